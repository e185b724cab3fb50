//! From another CNI to nodeweir, node by node.
