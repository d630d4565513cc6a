apiVersion: v2
name: paramd
description: A parameter server that keeps a model's weights and optimizer state out of its trainers
type: application
version: 0.1.0
appVersion: "0.1.0"
# For the label that gives a StatefulSet's pod its index.
kubeVersion: ">=1.28.0-0"
