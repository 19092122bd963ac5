global:
  scrape_interval: 15s

rule_files: [../monitoring/rules.yaml]

scrape_configs:
  - job_name: eragate
    static_configs:
      - targets: [gateway-1:9464, gateway-2:9464]
