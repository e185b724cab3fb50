# Made from the types in agent/objects by "make manifest".
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addresspools.nodeweir.io
spec:
  group: nodeweir.io
  names:
    kind: AddressPool
    plural: addresspools
    singular: addresspool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.ipv4.used
      name: IPv4 used
      type: integer
    - jsonPath: .status.ipv4.free
      name: IPv4 free
      type: integer
    - jsonPath: .status.ipv6.used
      name: IPv6 used
      type: integer
    - jsonPath: .status.ipv6.free
      name: IPv6 free
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            description: The addresses that LoadBalancer Services can get.
            properties:
              addresses:
                description: >-
                  Each is a CIDR such as 192.0.2.64/28, a range such as 192.0.2.10-192.0.2.19, or
                  one address.
                items:
                  maxLength: 96
                  type: string
                maxItems: 256
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: >-
                    write each as a CIDR such as 192.0.2.64/28, or a range such as
                    192.0.2.10-192.0.2.19
                  rule: >-
                    self.all(it, it.matches('^ *[0-9a-fA-F.:]+(/[0-9]{1,3}| *- *[0-9a-fA-F.:]+)?
                    *$'))
              announce:
                default:
                - L2
                description: |-
                  L2 makes one node answer ARP and NDP, and BGP makes all announce the addresses to their BGPPeers. With an empty
                  list, your own routes must bring the traffic.
                items:
                  enum:
                  - L2
                  - BGP
                  type: string
                type: array
              autoAssign:
                default: true
                description: >-
                  If it is false, only a Service that asks for this pool, or for one of its
                  addresses, gets one.
                type: boolean
              communities:
                default: []
                description: The BGP routes' communities, such as 64512:100, 4200000000:1:2 or no-export.
                items:
                  maxLength: 38
                  pattern: >-
                    ^([0-9]{1,5}:[0-9]{1,5}|(large:)?([0-9]{1,10}:){2}[0-9]{1,10}|no-export|no-advertise)$
                  type: string
                  x-kubernetes-validations:
                  - message: >-
                      a community's two parts are at most 65535, and a large one's three at most
                      4294967295
                    rule: "self.split(':').all(part, !part.matches('^[0-9]+$') || int(part) <= (size(self.split(':')) == 2 ? 65535 : 4294967295))"
                maxItems: 64
                type: array
              localPref:
                description: The routes' local preference in iBGP. By default, 100.
                format: int64
                maximum: 4294967295
                minimum: 0
                nullable: true
                type: integer
              namespaceSelector:
                description: The namespaces whose Services may use the pool. By default, all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              nodeSelector:
                description: >-
                  The nodes that may answer for the pool's addresses, or announce them. By
                  default, all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              serviceSelector:
                description: The Services that may use the pool. By default, all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
            required:
            - addresses
            type: object
          status:
            description: The controller writes it.
            properties:
              addresses:
                description: >-
                  The addresses of the last good spec. They stay in force while a later spec is
                  bad.
                items:
                  type: string
                type: array
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
              ipv4:
                properties:
                  free:
                    description: Those that a Service can get without asking for them.
                    format: int64
                    type: integer
                  used:
                    format: int64
                    type: integer
                required:
                - used
                - free
                type: object
              ipv6:
                properties:
                  free:
                    description: Those that a Service can get without asking for them.
                    format: int64
                    type: integer
                  used:
                    format: int64
                    type: integer
                required:
                - used
                - free
                type: object
            required:
            - addresses
            - ipv4
            - ipv6
            - conditions
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: addressleases.nodeweir.io
spec:
  group: nodeweir.io
  names:
    kind: AddressLease
    plural: addressleases
    singular: addresslease
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.services[0].namespace
      name: Namespace
      type: string
    - jsonPath: .spec.services[0].name
      name: Service
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            description: >-
              The controller's record of who has the address after which it is named. It
              keeps two Services from getting one.
            properties:
              pool:
                description: The pool that has last had the address.
                type: string
              services:
                items:
                  properties:
                    name:
                      type: string
                    namespace:
                      type: string
                    resourceVersion:
                      description: The version of the Service to which a controller may add the address.
                      pattern: ^[0-9]{1,19}$
                      type: string
                    terms:
                      description: A digest of what decides with whom the Service can share.
                      format: int64
                      type: integer
                    uid:
                      type: string
                  required:
                  - namespace
                  - name
                  - uid
                  - resourceVersion
                  - terms
                  type: object
                type: array
            required:
            - pool
            - services
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: bgppeers.nodeweir.io
spec:
  group: nodeweir.io
  names:
    kind: BGPPeer
    plural: bgppeers
    singular: bgppeer
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.peerAddress
      name: Address
      type: string
    - jsonPath: .spec.interface
      name: Interface
      type: string
    - jsonPath: .spec.myASN
      name: My ASN
      type: integer
    - jsonPath: .spec.peerASN
      name: Peer ASN
      type: integer
    - jsonPath: .spec.bfd
      name: BFD
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            description: A router to which nodes announce load balancers' addresses and their pod ranges.
            properties:
              advertisePodRanges:
                default: false
                description: Each node also announces its pod ranges.
                type: boolean
              bfd:
                default: false
                description: Run BFD, so that the router drops a dead node within a second.
                type: boolean
              ebgpMultiHop:
                default: false
                description: The router of an eBGP session is more than one hop away.
                type: boolean
              holdTime:
                default: 30s
                description: After this long in silence, either end gives the session up.
                maxLength: 32
                type: string
                x-kubernetes-validations:
                - message: write a duration from 3s to 65535s
                  rule: duration(self) >= duration('3s') && duration(self) <= duration('65535s')
              interface:
                description: For an unnumbered peer, the node's link on which the router advertises itself.
                nullable: true
                pattern: ^[^/ ]{1,15}$
                type: string
              myASN:
                description: The nodes' AS number. If it is the router's too, the session is iBGP.
                format: int64
                maximum: 4294967295
                minimum: 1
                type: integer
              nodeSelector:
                description: The nodes that connect to the router. By default, all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              passwordSecret:
                description: >-
                  A Secret in the agent's namespace, whose key `password` signs the session with
                  TCP MD5.
                nullable: true
                properties:
                  name:
                    pattern: ^[-.a-z0-9]{1,253}$
                    type: string
                required:
                - name
                type: object
              peerASN:
                description: The router's AS number.
                format: int64
                maximum: 4294967295
                minimum: 1
                type: integer
              peerAddress:
                description: The router's address.
                nullable: true
                pattern: ^[0-9a-fA-F.:]{2,45}$
                type: string
              peerPort:
                default: 179
                description: The router's TCP port.
                format: int64
                maximum: 65535
                minimum: 1
                type: integer
              sourceAddress:
                description: The node's address for the session. By default, its routes choose one.
                nullable: true
                pattern: ^[0-9a-fA-F.:]{2,45}$
                type: string
            required:
            - myASN
            - peerASN
            type: object
            x-kubernetes-validations:
            - message: name either a peerAddress or an interface
              rule: has(self.peerAddress) != has(self.interface)
            - message: an interface takes neither sourceAddress nor ebgpMultiHop
              rule: "!has(self.interface) || !has(self.sourceAddress) && !self.ebgpMultiHop"
        required:
        - spec
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: egressaddresses.nodeweir.io
spec:
  group: nodeweir.io
  names:
    kind: EgressAddress
    plural: egressaddresses
    singular: egressaddress
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.addresses
      name: Addresses
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.ipv4.gateway
      name: IPv4 gateway
      type: string
    - jsonPath: .status.ipv6.gateway
      name: IPv6 gateway
      type: string
    - jsonPath: .status.conditions[?(@.type=="Outranked")].status
      name: Outranked
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        properties:
          spec:
            description: The source address with which some pods leave the cluster.
            properties:
              addresses:
                description: >-
                  One address, or one of each family. The pods cannot leave in a family that has
                  none.
                items:
                  anyOf:
                  - format: ipv4
                  - format: ipv6
                  maxLength: 45
                  type: string
                maxItems: 2
                minItems: 1
                type: array
                x-kubernetes-validations:
                - message: give at most one address of each family
                  rule: size(self) < 2 || self[0].contains(':') != self[1].contains(':')
              announce:
                default:
                - L2
                description: |-
                  L2 makes the gateway answer ARP and NDP, and BGP makes it announce the address to its BGPPeers. With an empty
                  list, only a node that has the address on a link can be the gateway.
                items:
                  enum:
                  - L2
                  - BGP
                  type: string
                type: array
              destinations:
                default: []
                description: >-
                  The CIDRs towards which they use it. By default, all that is outside the
                  cluster.
                items:
                  format: cidr
                  maxLength: 49
                  type: string
                maxItems: 64
                type: array
              namespaceSelector:
                description: The namespaces whose pods use the address. An empty selector selects all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              nodeSelector:
                description: The nodes that may be the gateway. By default, all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
              podSelector:
                description: The pods in those namespaces that use it. By default, all.
                properties:
                  matchExpressions:
                    items:
                      properties:
                        key:
                          type: string
                        operator:
                          enum:
                          - In
                          - NotIn
                          - Exists
                          - DoesNotExist
                          type: string
                        values:
                          items:
                            type: string
                          type: array
                      required:
                      - key
                      - operator
                      type: object
                      x-kubernetes-validations:
                      - message: In and NotIn need values, and the other operators take none
                        rule: >-
                          (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) >
                          0)
                    maxItems: 64
                    type: array
                  matchLabels:
                    additionalProperties:
                      type: string
                    type: object
                type: object
            required:
            - addresses
            - namespaceSelector
            type: object
          status:
            description: The agents write it.
            properties:
              conditions:
                items:
                  properties:
                    lastTransitionTime:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      format: int64
                      nullable: true
                      type: integer
                    reason:
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
              ipv4:
                nullable: true
                properties:
                  address:
                    type: string
                  fixed:
                    description: The address is on a link of that Node, so no other takes it.
                    type: boolean
                  gateway:
                    description: The Node through which the pods leave.
                    type: string
                  lost:
                    description: That Node does not answer.
                    type: boolean
                  outrankedBy:
                    description: An EgressAddress that takes some of the traffic which this one selects.
                    nullable: true
                    type: string
                  sharedPod:
                    description: A pod that both select.
                    nullable: true
                    type: string
                required:
                - address
                - gateway
                - fixed
                - lost
                type: object
              ipv6:
                nullable: true
                properties:
                  address:
                    type: string
                  fixed:
                    description: The address is on a link of that Node, so no other takes it.
                    type: boolean
                  gateway:
                    description: The Node through which the pods leave.
                    type: string
                  lost:
                    description: That Node does not answer.
                    type: boolean
                  outrankedBy:
                    description: An EgressAddress that takes some of the traffic which this one selects.
                    nullable: true
                    type: string
                  sharedPod:
                    description: A pod that both select.
                    nullable: true
                    type: string
                required:
                - address
                - gateway
                - fixed
                - lost
                type: object
            required:
            - conditions
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
