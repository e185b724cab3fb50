apiVersion: v2
name: nodeweir
description: Pod network, Services, node-local DNS, secondary NICs and NetworkPolicy in one DaemonSet
version: 0.1.0
appVersion: 0.1.0
