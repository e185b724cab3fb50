# In place of kube-proxy, beside another CNI.
podNetwork: {enabled: false}
networkPolicy: {enabled: false}
dns: {enabled: false}
dra: {enabled: false}
