//! What differs between API servers, and between the ways to reach them.
