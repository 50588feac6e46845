//! Small validated types that the other crates share.
