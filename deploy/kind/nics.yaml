# A kind cluster for the examples of secondary NICs. Create it from the project's folder, where the paths below start.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
networking:
  disableDefaultCNI: true
  kubeProxyMode: none
featureGates:
  DRAConsumableCapacity: true
  DRADeviceTaints: true
  DRAExtendedResource: true
  ResourceHealthStatus: true
runtimeConfig:
  resource.k8s.io/v1alpha3: "true"
nodes:
  - role: control-plane
    extraMounts:
      - hostPath: deploy/kind/spare-link.conf
        containerPath: /etc/systemd/system/kubelet.service.d/spare-link.conf
        readOnly: true
  - role: worker
    extraMounts:
      - hostPath: deploy/kind/spare-link.conf
        containerPath: /etc/systemd/system/kubelet.service.d/spare-link.conf
        readOnly: true
