# Prometheus alert rules. They expect the agents' targets to have the labels job="fairlead" and node.
groups:
  - name: fairlead
    rules:
      - alert: FairleadAgentDown
        expr: up{job="fairlead"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} does not answer.
          description: Its rules stay as they were. New pods there are open or, with the CNI plugin, cannot start.
      - alert: FairleadPodsUnenforced
        expr: fairlead_pods_unenforced > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Pods on {{ $labels.node }} should be isolated, and are not.
          description: "`fairlead status --cluster` names them, with the cause."
      - alert: FairleadRoleNotReady
        expr: fairlead_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} role on {{ $labels.node }} is not ready.
          description: "`fairlead status --cluster` says what it waits for. While the policy role is not ready, pods may be open."
      - alert: FairleadPodsDegraded
        expr: fairlead_pods_degraded > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.node }} have rules that are rejected, out of date or outranked.
          description: The pods' Events give the cause.
      - alert: FairleadPolicyInvalid
        expr: max without (instance, node, pod) (fairlead_policies_invalid) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A NetworkPolicy cannot be read in full.
          description: The unreadable part allows nothing. `fairlead check` names it.
      - alert: FairleadClusterPolicyNotEnforced
        expr: max without (instance, node, pod) (fairlead_cluster_policies_invalid + fairlead_cluster_policies_unenforced) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A ClusterNetworkPolicy is invalid, or some node does not enforce it as written.
          description: The policy's Events give the cause.
      - alert: FairleadNotEnforcing
        expr: fairlead_policy_mode{mode!="enforce"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is in the mode {{ $labels.mode }}."
          description: Its pods are open. The Node's label fairlead/mode overrides the chart's policy.mode.
      - alert: FairleadStandingBy
        expr: fairlead_standing_by == 1
        for: 1d
        labels: {severity: info}
        annotations:
          summary: The {{ $labels.role }} role on {{ $labels.node }} has stood by for a day.
          description: It takes over once the program that it replaces has left the node.
      - alert: FairleadSourceFailing
        expr: increase(fairlead_source_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} cannot read {{ $labels.resource }}.
          description: The last state stays in force, and changes do not reach the node.
      - alert: FairleadSourceStale
        expr: max without (resource) (fairlead_source_age_seconds) > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.node }} has an out-of-date view of the cluster.
          description: New policies and pods do not reach its rules. `fairlead status --cluster` gives the cause.
      - alert: FairleadObjectUnreadable
        expr: max without (instance, node, pod) (fairlead_source_unreadable_objects) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An object among the {{ $labels.resource }} cannot be read, and fails closed.
          description: "`fairlead status --cluster` names it."
      - alert: FairleadPolicyUnsupported
        expr: max without (instance, node, pod) (fairlead_policies_unsupported + fairlead_policy_kinds_unlisted) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cluster has policies of a kind that fairlead does not enforce, or the agents cannot tell.
          description: What they deny may be open. `fairlead check` names them.
      - alert: FairleadStateFailing
        # A damaged file is counted before the first scrape, so its series never rises.
        expr: >-
          increase(fairlead_state_errors_total[15m]) > 0
          or (fairlead_state_errors_total > 0 unless fairlead_state_errors_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} cannot read or write {{ $labels.file }}.
          description: New pods may fail to start, and after a reboot its rules may have to wait for the API server.
      - alert: FairleadNftablesContested
        expr: increase(fairlead_nft_drift_repairs_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: Something on {{ $labels.node }} keeps changing the table inet fairlead.
          description: Pods can be open until each repair. Look for a service that flushes the ruleset.
      - alert: FairleadHnsFailing
        expr: increase(fairlead_hns_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: HNS on {{ $labels.node }} keeps failing the call {{ $labels.call }}.
          description: The agent's log has HNS's error.
      - alert: FairleadCniNotInstalled
        expr: fairlead_cni_installed == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: New pods on {{ $labels.node }} may bypass the CNI plugin.
          description: "`fairlead status --cluster` says why its conflist is missing or out of date."
      - alert: FairleadCniRefusing
        expr: increase(fairlead_cni_requests_total{command="add", result="refused"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} keeps new pods from starting.
          description: The pods' Events give the reason.
      - alert: FairleadDenialsRising
        # The hour before last is the baseline, so that a steady trickle of denials is no alert.
        expr: >-
          sum by (namespace) (rate(fairlead_denied_packets_total{mode="enforce"}[5m])) > 0.1
          unless sum by (namespace) (rate(fairlead_denied_packets_total{mode="enforce"}[5m]))
          < 3 * sum by (namespace) (rate(fairlead_denied_packets_total{mode="enforce"}[1h] offset 1h))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Policy denies more traffic than usual in the namespace {{ $labels.namespace }}.
          description: "`fairlead flows --denied --since 15m` lists the flows, with the policy responsible."
      - alert: FairleadSnatFailing
        expr: increase(fairlead_snat_failures_total{stage="active"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The SNAT rules on {{ $labels.node }} cannot be checked or written.
          description: Pods there may lose Azure's DNS and instance metadata. The agent's log has iptables' error.
      - alert: FairleadSnatContested
        expr: increase(fairlead_snat_drift_repairs_total[15m]) > 3 or fairlead_snat_shadowing_rules > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Another program on {{ $labels.node }} changes or outranks the SNAT rules.
          description: "`fairlead snat plan` shows earlier rules. If Azure CNS runs there, set its ProgramSNATIPTables to false."
      - alert: FairleadIpamRefusing
        expr: increase(fairlead_ipam_requests_total{result!="ok", result!="released"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "New pods on {{ $labels.node }} keep getting no address: {{ $labels.result }}."
          description: The pods' Events give the reason in full.
      - alert: FairleadIpamContested
        expr: fairlead_ipam_doubtful_addresses{kind="contested"} > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: An address on {{ $labels.node }} has two owners.
          description: "`fairlead status --cluster -o json` lists the owners. Delete the pods that share an address."
      - alert: FairleadIpamLeaking
        expr: fairlead_ipam_doubtful_addresses{kind="leaked"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Addresses on {{ $labels.node }} keep being left behind by their sandboxes.
          description: Each is reclaimed after the grace, if the API server answers. Look for failing DELs in the runtime's log.
      - alert: FairleadIpamOutsidePool
        expr: fairlead_ipam_doubtful_addresses{kind="outside"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pods on {{ $labels.node }} hold addresses that are no longer the node's.
          description: Another node may be given them. `fairlead status --cluster -o json` lists the owners; delete those pods.
      - alert: FairleadIpamFailing
        expr: increase(fairlead_ipam_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The ipam role on {{ $labels.node }} keeps failing at {{ $labels.operation }}.
          description: The agent's log has the error.
