# The pods of namespaces with the label egress=names may ask the cluster DNS, and reach port 443 of some names.
# They may reach nothing else, whatever their own NetworkPolicies say.
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: egress-to-names}
spec:
  tier: Admin
  priority: 50
  subject: {namespaces: {matchLabels: {egress: names}}}
  egress:
    - name: dns
      action: Accept
      to:
        - pods:
            namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
            podSelector: {matchLabels: {k8s-app: kube-dns}}
      protocols:
        - udp: {destinationPort: {number: 53}}
        - tcp: {destinationPort: {number: 53}}
    - name: names
      action: Accept
      to: [{domainNames: [example.org, "*.example.com"]}]
      protocols:
        - tcp: {destinationPort: {number: 443}}
    - name: the-rest
      action: Deny
      to: [{networks: [0.0.0.0/0, "::/0"]}]
