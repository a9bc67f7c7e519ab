global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  # The alerts select the workers by this job name.
  - job_name: stream-nb
    # Compose's DNS returns one A record for each worker replica.
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 9464
        refresh_interval: 10s
