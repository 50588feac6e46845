# For `promtool test rules`. The node "well" has at most a passing fault, and must never raise an alert.
rule_files: [../../../charts/fairlead/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{node="well", job="fairlead"}', values: 1x10 0 1x60}
      - {series: 'up{node="ill", job="fairlead"}', values: 1x10 0x60}
      - {series: 'fairlead_pods_unenforced{node="well"}', values: 0x10 1 0x60}
      - {series: 'fairlead_pods_unenforced{node="ill"}', values: 0x10 1x60}
      - {series: 'fairlead_ready{node="well", role="policy"}', values: 1x10 0 1x60}
      - {series: 'fairlead_ready{node="ill", role="policy"}', values: 1x10 0x60}
      - {series: 'fairlead_pods_degraded{node="well"}', values: 0x10 1 0x60}
      - {series: 'fairlead_pods_degraded{node="ill"}', values: 0x10 1x60}
      - {series: 'fairlead_policy_mode{node="well", mode="off"}', values: 0x10 1 0x60}
      - {series: 'fairlead_policy_mode{node="ill", mode="off"}', values: 0x10 1x60}
      - {series: 'fairlead_source_errors_total{node="well", resource="pods"}', values: 0x10 1x60}
      - {series: 'fairlead_source_errors_total{node="ill", resource="pods"}', values: 0+1x70}
      - {series: 'fairlead_state_errors_total{node="well", file="policy.json"}', values: 0x70}
      - {series: 'fairlead_state_errors_total{node="damaged", file="policy.json"}', values: _x10 1x60}
      - {series: 'fairlead_state_errors_total{node="ill", file="policy.json"}', values: 0+1x70}
      - {series: 'fairlead_nft_drift_repairs_total{node="well"}', values: 0x10 1x60}
      - {series: 'fairlead_nft_drift_repairs_total{node="ill"}', values: 0+1x70}
      - {series: 'fairlead_hns_errors_total{node="well", call="list"}', values: 0x10 1x60}
      - {series: 'fairlead_hns_errors_total{node="ill", call="list"}', values: 0+1x70}
      - {series: 'fairlead_cni_installed{node="well"}', values: 1x10 0 1x60}
      - {series: 'fairlead_cni_installed{node="ill"}', values: 1x10 0x60}
      - {series: 'fairlead_cni_requests_total{node="well", command="add", result="refused"}', values: 0x10 1x60}
      - {series: 'fairlead_cni_requests_total{node="ill", command="add", result="refused"}', values: 0+1x70}
      - {series: 'fairlead_snat_failures_total{node="well", stage="active"}', values: 0x10 1x60}
      - {series: 'fairlead_snat_failures_total{node="ill", stage="active"}', values: 0+1x70}
      - {series: 'fairlead_snat_drift_repairs_total{node="well"}', values: 0x10 1x60}
      - {series: 'fairlead_snat_drift_repairs_total{node="ill"}', values: 0+1x70}
      - {series: 'up{node="well", job="another"}', values: 0x70}
      - {series: 'fairlead_policy_mode{node="well", mode="enforce"}', values: 1x70}
      - {series: 'fairlead_cni_requests_total{node="well", command="add", result="ok"}', values: 0+9x70}
      - {series: 'fairlead_snat_failures_total{node="well", stage="other"}', values: 0+1x70}
      - {series: 'fairlead_snat_shadowing_rules{node="shadowed"}', values: 1x70}
      - {series: 'fairlead_policies_invalid{node="a"}', values: 1x70}
      - {series: 'fairlead_policies_invalid{node="b"}', values: 1x70}
      - {series: 'fairlead_ipam_requests_total{node="well", result="waiting-for-azure"}', values: 0x10 1x60}
      - {series: 'fairlead_ipam_requests_total{node="well", result="ok"}', values: 0+9x70}
      - {series: 'fairlead_ipam_requests_total{node="well", result="released"}', values: 0+1x70}
      - {series: 'fairlead_ipam_requests_total{node="ill", result="pool-full"}', values: 0+1x70}
      - {series: 'fairlead_ipam_doubtful_addresses{node="well", kind="withheld"}', values: 9x70}
      - {series: 'fairlead_ipam_doubtful_addresses{node="well", kind="contested"}', values: 0x10 1x3 0x60}
      - {series: 'fairlead_ipam_doubtful_addresses{node="ill", kind="contested"}', values: 0x10 1x60}
      - {series: 'fairlead_ipam_doubtful_addresses{node="well", kind="leaked"}', values: 0x10 1x3 0x60}
      - {series: 'fairlead_ipam_doubtful_addresses{node="leaky", kind="leaked"}', values: 0x10 1x60}
      - {series: 'fairlead_ipam_doubtful_addresses{node="well", kind="outside"}', values: 0x10 1 0x60}
      - {series: 'fairlead_ipam_doubtful_addresses{node="shrunk", kind="outside"}', values: 0x10 1x60}
      - {series: 'fairlead_ipam_errors_total{node="well", operation="wireserver"}', values: 0x10 1x60}
      - {series: 'fairlead_ipam_errors_total{node="ill", operation="survey"}', values: 0+1x70}
      - {series: 'fairlead_source_age_seconds{node="well", resource="remote-pods"}', values: 0x10 45 0x50}
      - {series: 'fairlead_source_age_seconds{node="ill", resource="remote-pods"}', values: 0+60x60}
      - {series: 'fairlead_source_unreadable_objects{node="ill", resource="namespaces"}', values: 1x60}
      - {series: 'fairlead_cluster_policies_invalid{node="ill"}', values: 0x60}
      - {series: 'fairlead_cluster_policies_unenforced{node="ill"}', values: 1x60}
      - {series: 'fairlead_policies_unsupported{node="ill"}', values: 0x60}
      - {series: 'fairlead_policy_kinds_unlisted{node="ill"}', values: 1x60}
    promql_expr_test:
      - expr: count by (alertname, node) (max_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="FairleadAgentDown", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadPodsUnenforced", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadRoleNotReady", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadPodsDegraded", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadNotEnforcing", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadSourceFailing", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadSourceStale", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadStateFailing", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadStateFailing", node="damaged"}', value: 1}
          - {labels: '{alertname="FairleadNftablesContested", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadHnsFailing", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadCniNotInstalled", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadCniRefusing", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadSnatFailing", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadSnatContested", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadSnatContested", node="shadowed"}', value: 1}
          - {labels: '{alertname="FairleadIpamRefusing", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadIpamContested", node="ill"}', value: 1}
          - {labels: '{alertname="FairleadIpamLeaking", node="leaky"}', value: 1}
          - {labels: '{alertname="FairleadIpamOutsidePool", node="shrunk"}', value: 1}
          - {labels: '{alertname="FairleadIpamFailing", node="ill"}', value: 1}
          # One for the cluster, though every node sees the policy.
          - {labels: '{alertname="FairleadPolicyInvalid"}', value: 1}
          - {labels: '{alertname="FairleadClusterPolicyNotEnforced"}', value: 1}
          - {labels: '{alertname="FairleadObjectUnreadable"}', value: 1}
          - {labels: '{alertname="FairleadPolicyUnsupported"}', value: 1}
      # It ends, though the counter stays where it is.
      - expr: count by (node) (ALERTS{alertname="FairleadStateFailing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{node="ill"}', value: 1}
  - interval: 4m
    input_series:
      - {series: 'fairlead_standing_by{node="well", role="policy"}', values: 1x300 0x80}
      - {series: 'fairlead_standing_by{node="ill", role="policy"}', values: 1x380}
    promql_expr_test:
      - expr: count by (alertname, node) (max_over_time(ALERTS{alertstate="firing"}[25h]))
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="FairleadStandingBy", node="ill"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'fairlead_denied_packets_total{namespace="steady", mode="enforce"}', values: 0+60x180}
      - {series: 'fairlead_denied_packets_total{namespace="audited", mode="audit"}', values: 0x150 0+60x30}
      - {series: 'fairlead_denied_packets_total{namespace="brief", mode="enforce"}', values: 0x176 600x4}
      - {series: 'fairlead_denied_packets_total{namespace="broken", mode="enforce"}', values: 0x150 0+60x30}
      - {series: 'fairlead_denied_packets_total{namespace="new", mode="enforce"}', values: _x150 0+60x30}
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - {labels: '{alertname="FairleadDenialsRising", namespace="broken"}', value: 1}
          - {labels: '{alertname="FairleadDenialsRising", namespace="new"}', value: 1}
