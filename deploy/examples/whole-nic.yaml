# Two pods on two nodes, each with a whole NIC of its node.
# The class is an administrator's: it says which NICs may be claimed, and what claims may ask.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: whole-nic
spec:
  selectors:
    - cel:
        expression: device.driver == "dra.nodeweir.io" && device.attributes["dra.nodeweir.io"].ifName == "eth1"
  config:
    - opaque:
        driver: dra.nodeweir.io
        parameters:
          ranges: [192.168.77.0/24]
          limits: {maxMtu: 1500, routes: true}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-nic
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly: {deviceClassName: whole-nic}
      config:
        - opaque:
            driver: dra.nodeweir.io
            parameters:
              interface: {name: data, mtu: 1400}
              routes: [{destination: 192.168.78.0/24, gateway: 192.168.77.1}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: whole-nic
spec:
  replicas: 2
  selector:
    matchLabels: {app: whole-nic}
  template:
    metadata:
      labels: {app: whole-nic}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      resourceClaims:
        - {name: nic, resourceClaimTemplateName: whole-nic}
      containers:
        - name: main
          image: busybox:1.37
          command: [httpd, -f, -p, "8080"]
          resources:
            claims: [{name: nic}]
