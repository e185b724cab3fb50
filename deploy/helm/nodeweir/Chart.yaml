apiVersion: v2
name: nodeweir
description: Pod network, Services, node-local DNS, secondary NICs and NetworkPolicy in one DaemonSet
version: 0.2.0
appVersion: 0.2.0
