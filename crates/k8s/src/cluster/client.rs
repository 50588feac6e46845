//! Finding the API server and the credentials for it.

use std::path::{Path, PathBuf};

use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::{ClusterError, proxy, transport};

#[derive(Clone, Debug, Default)]
pub struct Connection {
    /// The default is `$KUBECONFIG`, then `~/.kube/config`, then the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// The default is the current context.
    pub context: Option<String>,
    /// Replaces the server's URL, for a node on which Services do not work yet.
    pub server: Option<String>,
}

pub(super) async fn connect(connection: &Connection) -> Result<kube::Client, ClusterError> {
    let context = connection.context.as_deref();
    let (mut config, proxy_url) = match &connection.kubeconfig {
        Some(path) => load(Kubeconfig::read_from(path), context)
            .await
            .map_err(|error| unusable(&format!("cannot use kubeconfig {}", path.display()), &error))?,
        None => match (
            load(Kubeconfig::read(), context).await,
            in_cluster_server(connection),
        ) {
            (Ok(loaded), _) => loaded,
            (Err(error), _) if context.is_some() => {
                return Err(unusable("cannot use --context", &error));
            }
            (Err(_), Some(server)) => (service_account(&server).await?, None),
            (Err(error), None) => {
                let error = unusable("not in a pod, and no usable kubeconfig", &error);
                return Err(error.with_advice("set KUBECONFIG, or pass --kubeconfig"));
            }
        },
    };
    if let Some(server) = &connection.server {
        let failed = |error| ClusterError::new(format!("{server:?} is not an API server URL"), &error);
        config.cluster_url = server.parse().map_err(failed)?;
    }
    let proxy = proxy::choose(&config.cluster_url, proxy_url, |name| std::env::var(name).ok())
        .map_err(|error| ClusterError::new("cannot use the proxy", &error))?;
    transport::client(config, proxy)
        .map_err(|error| ClusterError::new("cannot set up the API client", &*error))
}

/// `kube` quotes a path twice, and calls any context the current one.
fn unusable(attempt: &str, error: &KubeconfigError) -> ClusterError {
    match error {
        KubeconfigError::ReadConfig(cause, path) => {
            ClusterError(format!("{attempt}: cannot read {}: {cause}", path.display()))
        }
        KubeconfigError::LoadContext(name) => ClusterError(format!("{attempt}: there is no context {name}")),
        error => ClusterError::new(attempt, error),
    }
}

/// Also returns the cluster's own `proxy-url`, which `Config` does not tell apart from `HTTPS_PROXY`.
async fn load(
    kubeconfig: Result<Kubeconfig, KubeconfigError>,
    context: Option<&str>,
) -> Result<(Config, Option<String>), KubeconfigError> {
    let kubeconfig = kubeconfig?;
    let proxy_url = proxy_url(&kubeconfig, context);
    let options = KubeConfigOptions {
        context: context.map(Into::into),
        ..KubeConfigOptions::default()
    };
    Ok((
        Config::from_custom_kubeconfig(kubeconfig, &options).await?,
        proxy_url,
    ))
}

fn proxy_url(kubeconfig: &Kubeconfig, context: Option<&str>) -> Option<String> {
    let name = context.or(kubeconfig.current_context.as_deref())?;
    let context = kubeconfig
        .contexts
        .iter()
        .find(|context| context.name == name)?
        .context
        .as_ref()?;
    let cluster = kubeconfig
        .clusters
        .iter()
        .find(|cluster| cluster.name == context.cluster)?;
    cluster.cluster.as_ref()?.proxy_url.clone()
}

fn in_cluster_server(connection: &Connection) -> Option<String> {
    connection.server.clone().or_else(|| {
        let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
        let port = std::env::var("KUBERNETES_SERVICE_PORT").ok()?;
        Some(if host.contains(':') {
            format!("https://[{host}]:{port}")
        } else {
            format!("https://{host}:{port}")
        })
    })
}

/// `kube` knows only the fixed path, and containerd 1.6 mounts a Windows HostProcess pod's volumes
/// under a directory of its own. A token given as a file is read again as it rotates.
async fn service_account(server: &str) -> Result<Config, ClusterError> {
    let root = std::env::var_os("CONTAINER_SANDBOX_MOUNT_POINT").unwrap_or_else(|| "/".into());
    let dir: PathBuf = ["var", "run", "secrets", "kubernetes.io", "serviceaccount"]
        .iter()
        .fold(root.into(), |path, part| Path::join(&path, part));
    let failed = |error: &dyn std::error::Error| {
        ClusterError::new(
            format!("cannot use the service account in {}", dir.display()),
            error,
        )
    };
    let kubeconfig = serde_json::from_value(serde_json::json!({
        "current-context": "pod",
        "contexts": [{"name": "pod", "context": {"cluster": "pod", "user": "pod"}}],
        "clusters": [{"name": "pod", "cluster": {
            "server": server,
            "certificate-authority": dir.join("ca.crt").to_string_lossy(),
        }}],
        "users": [{"name": "pod", "user": {"tokenFile": dir.join("token").to_string_lossy()}}],
    }));
    let kubeconfig = kubeconfig.map_err(|error| failed(&error))?;
    let config = Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await;
    let mut config = config.map_err(|error| failed(&error))?;
    config.root_cert_file = Some(dir.join("ca.crt"));
    Ok(config)
}
