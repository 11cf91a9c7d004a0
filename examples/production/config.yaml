rollout:
  # One canary for each architecture, never on a critical node.
  canarySelector: tier!=critical
  canaryPer: [kubernetes.io/arch]
  canarySoak: 15m
  steps:
    - {nodes: 5%, selector: tier!=critical, soak: 30m, approve: true}
    - {by: topology.kubernetes.io/zone, soak: 1h}
  checks:
    # Fails if over 5% of the updated pods keep restarting. The metrics come from kube-state-metrics.
    - name: restarts
      prometheus:
        url: http://prometheus-operated.monitoring:9090
        query: |
          count(
            kube_pod_info{namespace="$namespace", pod=~"$pods"}
            and on (namespace, pod) increase(kube_pod_container_status_restarts_total[10m]) > 2
          ) / count(kube_pod_info{namespace="$namespace", pod=~"$pods"}) > 0.05
        expect: count(kube_pod_info{namespace="$namespace", pod=~"$pods"})
  windows:
    - {days: [Mon-Thu], from: "09:00", to: "16:00", timeZone: Europe/Paris}
  prePull: true
daemonSets:
  # The CSI plugin keeps the canaries, the check and the window, and has one step.
  csi:
    rollout:
      steps: [{nodes: 25%, soak: 30m}]
