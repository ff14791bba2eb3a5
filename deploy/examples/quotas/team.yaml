# Two whole GPUs and two small partitions for a namespace, and nothing else. See docs/quotas.md.
# A class that a quota leaves out has no bound, so this names each class of the chart.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpus
spec:
  hard:
    gpu.nvidia.com.deviceclass.resource.k8s.io/devices: 2
    1g.10gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 2
    # With these, a pod whose limit is too high is refused at once, and does not stay pending.
    requests.nvidia.com/gpu: 2
    requests.nvidia.com/mig-1g.10gb: 2

    # This class has partitions of every size.
    mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    monitor.gpugraft.io.deviceclass.resource.k8s.io/devices: 0
    shared.gpu.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    1g.6gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    2g.12gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    4g.24gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    1g.5gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    2g.10gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    3g.20gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    4g.20gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    7g.40gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    1g.20gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    2g.20gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    3g.40gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    4g.40gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    7g.80gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    1g.18gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    1g.35gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    2g.35gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    3g.71gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    4g.71gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
    7g.141gb.mig.nvidia.com.deviceclass.resource.k8s.io/devices: 0
