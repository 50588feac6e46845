//! Judges which labels say what a pod is, and which change with each pod or release.

use crate::traffic::workloads::JOB_NAME_LABELS;

/// By convention these say what a pod is.
const IDENTITY_KEYS: [&str; 7] = [
    "app.kubernetes.io/name",
    "app.kubernetes.io/instance",
    "app.kubernetes.io/component",
    "app",
    "k8s-app",
    "component",
    "name",
];
/// A key whose name has one of these words changes with each pod or release, as `pod-template-hash` does.
const UNSTABLE_WORDS: [&str; 15] = [
    "build",
    "chart",
    "checksum",
    "commit",
    "date",
    "digest",
    "generation",
    "hash",
    "index",
    "revision",
    "sha",
    "tag",
    "timestamp",
    "uid",
    "version",
];
const UNSTABLE_KEYS: [&str; 4] = [
    "statefulset.kubernetes.io/pod-name",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
    "kubernetes.io/hostname",
];
/// Git shortens a commit's hash to this.
const MIN_HASH_LENGTH: usize = 7;

pub(super) fn is_identity(key: &str) -> bool {
    IDENTITY_KEYS.contains(&key)
}

pub(super) fn is_stable(key: &str) -> bool {
    let name = key.rsplit('/').next().unwrap_or(key);
    let camel_case = name
        .as_bytes()
        .chunk_by(|left, right| !(left.is_ascii_lowercase() && right.is_ascii_uppercase()));
    let mut words = camel_case.flat_map(|part| part.split(|byte| b"-_.".contains(byte)));
    let is_unstable = |word: &[u8]| {
        UNSTABLE_WORDS
            .iter()
            .any(|listed| word.eq_ignore_ascii_case(listed.as_bytes()))
    };
    !UNSTABLE_KEYS.contains(&key) && !JOB_NAME_LABELS.contains(&key) && !words.any(is_unstable)
}

/// Whether a value has a version such as `1.4`, a hash or a timestamp in it.
pub(super) fn looks_generated(value: &str) -> bool {
    let is_version = |bytes: &[u8]| matches!(bytes, [b'0'..=b'9', b'.', b'0'..=b'9']);
    let is_hash = |word: &str| {
        word.len() >= MIN_HASH_LENGTH
            && word.bytes().all(|byte| byte.is_ascii_hexdigit())
            && word.bytes().any(|byte| byte.is_ascii_digit())
    };
    value.as_bytes().windows(3).any(is_version) || value.split(['-', '_', '.']).any(is_hash)
}
