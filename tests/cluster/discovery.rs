//! Finding the API server from the files that each distribution keeps on a node.
