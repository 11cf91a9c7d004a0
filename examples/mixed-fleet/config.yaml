gate:
  rules:
    # Every node waits for those of these that select it.
    - daemonSets: [agent, kube-system/aws-node]
    # GPU nodes wait for more, and get longer.
    - nodes: pool=gpu
      daemonSets: [gpu/device-plugin]
      resources: [nvidia.com/gpu]
      conditions: [GPUHealthy=True, KernelDeadlock!=True]
      readinessTimeout: 30m
    - nodes: kubernetes.io/os=windows
      daemonSets: [agent-windows]
      readinessTimeout: 20m
