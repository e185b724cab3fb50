# Keeps tenants apart by default. A tenant's namespaces have its name in the label "tenant", which only administrators
# may set. Pods of namespaces without that label, such as an ingress controller's, still reach every tenant.
#
# Each tenant needs a policy like the first two.
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: tenant-red}
spec:
  tier: Baseline
  priority: 10
  subject: {namespaces: {matchLabels: {tenant: red}}}
  ingress:
    - {name: own-pods, action: Accept, from: [{namespaces: {matchLabels: {tenant: red}}}]}
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: tenant-blue}
spec:
  tier: Baseline
  priority: 10
  subject: {namespaces: {matchLabels: {tenant: blue}}}
  ingress:
    - {name: own-pods, action: Accept, from: [{namespaces: {matchLabels: {tenant: blue}}}]}
---
apiVersion: policy.networking.k8s.io/v1alpha2
kind: ClusterNetworkPolicy
metadata: {name: tenants-apart}
spec:
  tier: Baseline
  priority: 100
  subject: {namespaces: {matchExpressions: [{key: tenant, operator: Exists}]}}
  ingress:
    - name: other-tenants
      action: Deny
      from: [{namespaces: {matchExpressions: [{key: tenant, operator: Exists}]}}]
