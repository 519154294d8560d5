global:
  scrape_interval: 10s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: fallow
    honor_labels: true
    static_configs:
      - targets: ["fleet:8471", "worker:8471", "ledger:8471", "dashboard:8471"]
