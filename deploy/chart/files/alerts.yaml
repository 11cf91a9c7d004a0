groups:
  - name: ds-readiness-controller
    rules:
      - alert: DSReadinessNodeStuck
        expr: max(dsreadiness_gated_oldest_seconds) > 900
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A node has been gated for over 15 minutes.
          description: Run `ds-readiness-controller status`, then `explain NODE`.
      - alert: DSReadinessOpenNodesUnready
        expr: sum(dsreadiness_unready_open_nodes{spared!~"MaxNodes|Refused"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} open nodes take workloads while a required pod is down."
          description: Run `ds-readiness-controller status`, then `explain NODE`.
      - alert: DSReadinessRegateLimitReached
        expr: max(dsreadiness_unready_open_nodes{spared="MaxNodes"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} more nodes should be gated again than gate.regate.maxNodes allows."
          description: A required DaemonSet is probably failing everywhere. Run `ds-readiness-controller status`.
      - alert: DSReadinessRegateRefused
        expr: max(dsreadiness_unready_open_nodes{spared="Refused"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The apiserver refuses to gate nodes again.
          description: Set allowRegate in the chart, and read the nodes' RegateRefused events.
      - alert: DSReadinessGateBypassed
        expr: max(dsreadiness_gate_bypass_seconds) > 0
        labels: {severity: warning}
        annotations:
          summary: The gate is bypassed, so nodes open without their pods.
          description: It ends by itself. `ds-readiness-controller gate bypass --for 0` ends it now.
      - alert: DSReadinessGateCannotRead
        expr: max(dsreadiness_gate_unreadable_daemonsets) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gate waits for a DaemonSet that the controller may not read.
          description: Run `ds-readiness-controller status`, which names the namespace.
      - alert: DSReadinessNodesStranded
        expr: max(dsreadiness_stranded_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes have the gate's former taint key, which nothing removes."
          description: Run `ds-readiness-controller status`, which names them.
      - alert: DSReadinessRolloutFailed
        expr: max by (daemonset) (dsreadiness_rollout_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: "A release of {{ $labels.daemonset }} has failed."
          description: Run `ds-readiness-controller rollout history`, then mend or revert the ConfigMap.
      - alert: DSReadinessRolloutStalled
        expr: max by (daemonset) (dsreadiness_rollout_phase{phase=~"Stalled|AwaitingPromotion"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The rollout of {{ $labels.daemonset }} needs a person."
          description: Run `ds-readiness-controller status`, which names what holds it up.
      - alert: DSReadinessNodesKeptPrevious
        expr: max by (daemonset, reason) (dsreadiness_rollout_kept_nodes) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes keep an earlier revision of {{ $labels.daemonset }}: {{ $labels.reason }}."
          description: Run `ds-readiness-controller status`, which names them. Fix the nodes, then run `rollout retry` with the DaemonSet's name.
      - alert: DSReadinessInputRefused
        expr: min(dsreadiness_input_accepted) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The ConfigMap is refused or missing, and its last good content goes on.
          description: Run `ds-readiness-controller status`, which names the mistake.
      - alert: DSReadinessDaemonSetBlocked
        expr: max by (daemonset) (dsreadiness_daemonset_blocked) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.daemonset }} cannot be managed."
          description: Run `ds-readiness-controller status`, which names the missing permission or namespace.
      - alert: DSReadinessNoLeader
        expr: absent(dsreadiness_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, so no new node opens.
          description: Read the log and the events of the controller's pods.
