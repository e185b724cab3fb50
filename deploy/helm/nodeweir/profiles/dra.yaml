# Secondary NICs alone, beside another CNI and another Service proxy.
services: {enabled: false}
podNetwork: {enabled: false}
networkPolicy: {enabled: false}
dns: {enabled: false}
apiServer:
  kubeletConfigDirs: []
