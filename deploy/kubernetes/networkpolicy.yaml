# Only distmarkov's pods may open connections to its schedulers, workers and drivers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distmarkov
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: distmarkov}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: distmarkov}
