apiVersion: 1
providers:
  - name: fallow
    type: file
    options:
      path: /etc/grafana/dashboards
