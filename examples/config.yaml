# Every field is optional; docs/configuration.md lists them with their defaults.
gate:
  taint: agent.datadoghq.com/not-ready=presence:NoSchedule
rollout:
  canaryNodes: 1
  progressDeadline: 10m
