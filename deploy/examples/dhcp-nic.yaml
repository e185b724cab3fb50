# A pod that gets its second address and its default route from a DHCP server. It still reaches Services through eth0.
# A real network has a server of its own. Here a second pod plays that part.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: dhcp-nic
spec:
  selectors:
    - cel:
        expression: device.driver == "dra.nodeweir.io" && device.attributes["dra.nodeweir.io"].ifName == "eth1"
  config:
    - opaque:
        driver: dra.nodeweir.io
        parameters:
          mode: macvlan
          interface: {dhcp: true}
          limitBandwidth: false
          limits: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: dhcp-nic
spec:
  spec:
    devices:
      requests:
        - name: nic
          exactly:
            deviceClassName: dhcp-nic
            capacity:
              requests: {bandwidth: 1M}
---
apiVersion: v1
kind: Pod
metadata:
  name: dhcp-client
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: nic, resourceClaimTemplateName: dhcp-nic}
  containers:
    - name: main
      image: busybox:1.37
      command: [httpd, -f, -p, "8080"]
      resources:
        claims: [{name: nic}]
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: dhcp-server
spec:
  selectors:
    - cel:
        expression: device.driver == "dra.nodeweir.io" && device.attributes["dra.nodeweir.io"].ifName == "eth1"
  config:
    - opaque:
        driver: dra.nodeweir.io
        parameters:
          mode: macvlan
          interface: {addresses: [192.168.80.1/24]}
          # The guard would drop the server's answers.
          guard: false
          limits: {}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: dhcp-server
spec:
  devices:
    requests:
      - name: nic
        exactly:
          deviceClassName: dhcp-server
          capacity:
            requests: {bandwidth: 10M}
---
apiVersion: v1
kind: Pod
metadata:
  name: dhcp-server
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - {name: nic, resourceClaimName: dhcp-server}
  containers:
    - name: main
      image: busybox:1.37
      command:
        - sh
        - -ec
        - |
          printf '%s\n' 'interface net1' 'start 192.168.80.100' 'end 192.168.80.199' 'lease_file /tmp/leases' \
            'option subnet 255.255.255.0' 'option router 192.168.80.1' 'option mtu 1400' >/tmp/udhcpd.conf
          httpd -p 8080
          exec udhcpd -f /tmp/udhcpd.conf
      resources:
        claims: [{name: nic}]
