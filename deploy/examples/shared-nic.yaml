# Three pods that share NICs as macvlan children, each held to 20 Mbit/s.
# Before Kubernetes 1.36 this needs the DRAConsumableCapacity feature gate.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: shared-nic
spec:
  selectors:
    - cel:
        expression: device.driver == "dra.nodeweir.io" && device.attributes["dra.nodeweir.io"].ifName == "eth1"
  config:
    - opaque:
        driver: dra.nodeweir.io
        parameters:
          mode: macvlan
          ranges: [192.168.77.0/24, "fd00:77::/64"]
          limits: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: shared-nic
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: shared-nic
            capacity:
              requests: {bandwidth: 20M}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shared-nic
spec:
  replicas: 3
  selector:
    matchLabels: {app: shared-nic}
  template:
    metadata:
      labels: {app: shared-nic}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: shared-nic}
      resourceClaims:
        - {name: nic, resourceClaimTemplateName: shared-nic}
      containers:
        - name: main
          image: busybox:1.37
          command: [httpd, -f, -p, "8080"]
          resources:
            claims: [{name: nic}]
