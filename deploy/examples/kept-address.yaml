# A pod that has the same second address on whichever node it runs, since its claim has a name and outlives it.
# What is sent from that address leaves through the NIC's gateway, and everything else through eth0.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: kept-address
spec:
  selectors:
    - cel:
        expression: device.driver == "dra.nodeweir.io" && device.attributes["dra.nodeweir.io"].ifName == "eth1"
  config:
    - opaque:
        driver: dra.nodeweir.io
        parameters:
          mode: macvlan
          ranges:
            - {cidr: 192.168.81.0/24, start: 192.168.81.100, end: 192.168.81.199, exclude: [192.168.81.100/30]}
          routes:
            - {destination: 192.168.81.0/24, table: 100}
            - {destination: 0.0.0.0/0, gateway: 192.168.81.1, table: 100}
          rules:
            - {source: 192.168.81.0/24, table: 100}
          sysctls: {ipv4.arp_ignore: "1"}
          limits: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: kept-address
spec:
  devices:
    requests:
      - name: nic
        exactly:
          deviceClassName: kept-address
          capacity:
            requests: {bandwidth: 100M}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kept-address
spec:
  # A NIC can be in one pod only, so the old pod must be gone before the new one starts.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: kept-address}
  template:
    metadata:
      labels: {app: kept-address}
    spec:
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      resourceClaims:
        - {name: nic, resourceClaimName: kept-address}
      containers:
        - name: main
          image: busybox:1.37
          command: [httpd, -f, -p, "8080"]
          resources:
            claims: [{name: nic}]
