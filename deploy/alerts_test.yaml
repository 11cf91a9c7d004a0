# Unit tests of the alert rules, for `promtool test rules`.
rule_files: [chart/files/alerts.yaml]
tests:
  - name: a healthy controller with a standby raises nothing
    interval: 1m
    input_series:
      - {series: 'dsreadiness_leader{pod="a"}', values: 1+0x30}
      - {series: 'dsreadiness_leader{pod="b"}', values: 0+0x30}
      - {series: dsreadiness_gated_oldest_seconds, values: 40+0x30}
      - {series: dsreadiness_input_accepted, values: 1+0x30}
      - {series: 'dsreadiness_daemonset_blocked{daemonset="n/a"}', values: 0+0x30}
      - {series: 'dsreadiness_rollout_phase{daemonset="n/a",phase="Rolling"}', values: 1+0x30}
      - {series: 'dsreadiness_rollout_phase{daemonset="n/a",phase="Stalled"}', values: 0+0x30}
      - {series: 'dsreadiness_rollout_failed{daemonset="n/a"}', values: 0+0x30}
      - {series: 'dsreadiness_unready_open_nodes{spared="MaxNodes"}', values: 0+0x30}
      - {series: 'dsreadiness_unready_open_nodes{spared="Refused"}', values: 0+0x30}
      - {series: 'dsreadiness_unready_open_nodes{spared="RegateOff"}', values: 0+0x30}
      - {series: dsreadiness_gate_bypass_seconds, values: 0+0x30}
      - {series: dsreadiness_gate_unreadable_daemonsets, values: 0+0x30}
      - {series: dsreadiness_stranded_nodes, values: 0+0x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'dsreadiness_leader{pod="b"}', values: 0+0x30}
      - {series: dsreadiness_gated_oldest_seconds, values: 0+60x30}
      - {series: dsreadiness_input_accepted, values: 0+0x30}
      - {series: 'dsreadiness_daemonset_blocked{daemonset="n/a"}', values: 1+0x30}
      - {series: 'dsreadiness_rollout_phase{daemonset="n/a",phase="Stalled"}', values: 1+0x30}
      - {series: 'dsreadiness_rollout_failed{daemonset="n/a"}', values: 1+0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="DSReadinessNodeStuck"}', value: 1}
          - {labels: '{alertname="DSReadinessRolloutFailed"}', value: 1}
          - {labels: '{alertname="DSReadinessRolloutStalled"}', value: 1}
          - {labels: '{alertname="DSReadinessInputRefused"}', value: 1}
          - {labels: '{alertname="DSReadinessDaemonSetBlocked"}', value: 1}
          - {labels: '{alertname="DSReadinessNoLeader"}', value: 1}
  - name: each fault of the gate raises its own alert
    interval: 1m
    input_series:
      - {series: 'dsreadiness_leader{pod="a"}', values: 1+0x70}
      - {series: 'dsreadiness_unready_open_nodes{spared="MaxNodes"}', values: 3+0x9 0+0x60}
      - {series: 'dsreadiness_unready_open_nodes{spared="Refused"}', values: 0+0x9 1+0x9 0+0x50}
      - {series: 'dsreadiness_unready_open_nodes{spared="RegateOff"}', values: 0+0x19 1+0x9 0+0x40}
      - {series: dsreadiness_gate_bypass_seconds, values: 0+0x29 600-60x10 0+0x29}
      - {series: dsreadiness_gate_unreadable_daemonsets, values: 0+0x39 1+0x9 0+0x20}
      - {series: dsreadiness_stranded_nodes, values: 0+0x49 2+0x20}
    promql_expr_test:
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 8m, exp_samples: [{labels: '{alertname="DSReadinessRegateLimitReached"}', value: 1}]}
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 18m, exp_samples: [{labels: '{alertname="DSReadinessRegateRefused"}', value: 1}]}
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 28m, exp_samples: [{labels: '{alertname="DSReadinessOpenNodesUnready"}', value: 1}]}
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 38m, exp_samples: [{labels: '{alertname="DSReadinessGateBypassed"}', value: 1}]}
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 48m, exp_samples: [{labels: '{alertname="DSReadinessGateCannotRead"}', value: 1}]}
      - {expr: 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 58m, exp_samples: [{labels: '{alertname="DSReadinessNodesStranded"}', value: 1}]}
  - name: nodes that keep an earlier revision raise an alert after an hour, with the reason
    interval: 1m
    input_series:
      - {series: 'dsreadiness_leader{pod="a"}', values: 1+0x70}
      - {series: 'dsreadiness_rollout_kept_nodes{daemonset="n/a",reason="NoRoom"}', values: 2+0x70}
      - {series: 'dsreadiness_rollout_kept_nodes{daemonset="n/a",reason="ReleaseFailed"}', values: 0+0x70}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 50m, exp_samples: []}
      - expr: count by (alertname, reason) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="DSReadinessNodesKeptPrevious",reason="NoRoom"}', value: 1}
  - name: no replica at all is no leader
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="DSReadinessNoLeader"}', value: 1}
