rule_files: [alerts.yaml]
scrape_configs:
  - job_name: jaxserve
    scrape_interval: 5s
    authorization:  # The API key guards /metrics too.
      credentials_file: /run/secrets/api_key
    static_configs:
      - targets: ["jaxserve:8000"]
