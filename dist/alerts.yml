# Prometheus alert rules for a rack. They need the controllers' /metrics, scraped as the job `brickvm`.
groups:
  - name: brickvm
    rules:
      - alert: BrickvmNoLeader
        expr: absent(brickvm_controller_leader == 1)
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "No controller leads the rack. VMs run on, but none is restarted or moved." }
      - alert: BrickvmControllerDown
        expr: up{job="brickvm"} == 0
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "The controller at {{ $labels.instance }} does not answer." }
      - alert: BrickvmBrickLost
        expr: brickvm_rack_brick_state{state=~"silent|dead"}
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "The {{ $labels.kind }} brick {{ $labels.brick }} is {{ $labels.state }}." }
      - alert: BrickvmVmStalled
        expr: brickvm_rack_vm_memory_state{state=~"stalled|lost"}
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.vm }} cannot reach its memory." }
      - alert: BrickvmVmDegraded
        expr: brickvm_rack_vm_memory_state{state="degraded"}
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.vm }} is short of a replica. Add a memory brick in another tray." }
      - alert: BrickvmVmDown
        expr: brickvm_rack_vm_state{state=~"failed|unreachable|pending"}
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.vm }} is {{ $labels.state }}. `brickvm rack show` says why." }
      - alert: BrickvmVmKeepsFailing
        expr: increase(brickvm_rack_vm_restarts_total[1h]) + increase(brickvm_rack_vm_take_overs_total[1h]) > 2
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.vm }} has been lost several times within an hour." }
      - alert: BrickvmVmShortOfCache
        expr: avg_over_time(brickvm_rack_vm_stall_ratio[5m]) > 0.2
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.vm }} waits for its memory {{ $value | humanizePercentage }} of the time." }
      - alert: BrickvmMoveFailed
        expr: brickvm_rack_vm_move_failed == 1
        labels: { severity: warning }
        annotations: { summary: "A migration of {{ $labels.vm }} has failed." }
      - alert: BrickvmProtectionBehind
        expr: brickvm_rack_vm_protected == 0 or brickvm_rack_vm_checkpoint_age_seconds > 30
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.vm }} is to be protected, but has no recent checkpoint." }
      - alert: BrickvmCheckpointDamaged
        expr: brickvm_rack_checkpoint_state{state=~"degraded|unavailable"}
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The checkpoint {{ $labels.checkpoint }} is {{ $labels.state }}." }
      - alert: BrickvmGroupTooSmall
        expr: brickvm_rack_group_healthy_members < brickvm_rack_group_min_members
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The group {{ $labels.group }} has only {{ $value }} healthy members." }
      - alert: BrickvmPoolNearlyFull
        expr: >
          sum(brickvm_rack_brick_used_bytes{kind="memory"})
          / sum(brickvm_rack_brick_capacity_bytes{kind="memory"} and ignoring(state) brickvm_rack_brick_state{state=~"up|off"}) > 0.9
        for: 10m
        labels: { severity: warning }
        annotations: { summary: "The memory pool is {{ $value | humanizePercentage }} full." }
      - alert: BrickvmMixedVersions
        expr: count(count by (version) (brickvm_rack_brick_info)) > 1
        for: 1d
        labels: { severity: warning }
        annotations: { summary: "The bricks run different versions. Finish the upgrade." }
