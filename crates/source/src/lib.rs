//! Kubernetes or manifest files, as one stream of model changes.
