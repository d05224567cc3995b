//! Parses the path of a request to the API server.

use http::Uri;
use percent_encoding::percent_decode_str;

#[derive(Default)]
pub(super) struct Route {
    /// The path and the query, without the parameters that select a page.
    pub(super) key: String,
    pub(super) namespace: Option<String>,
    /// A resource such as `pods`, or else `version`.
    pub(super) resource: String,
    pub(super) name: Option<String>,
    parameters: Vec<(String, String)>,
}

impl Route {
    pub(super) fn parse(uri: &Uri) -> Self {
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let pairs = uri
            .query()
            .unwrap_or_default()
            .split('&')
            .filter_map(|pair| pair.split_once('='));
        let pairs = Vec::from_iter(pairs.filter(|(key, _)| !["limit", "continue"].contains(key)));
        let query =
            Vec::from_iter(pairs.iter().map(|(key, value)| format!("{key}={value}"))).join("&");

        let segments = Vec::from_iter(uri.path().split('/').skip(1));
        let (["api", _, rest @ ..] | ["apis", _, _, rest @ ..] | rest) = &segments[..];
        let (namespace, rest) = match rest {
            ["namespaces", namespace, rest @ ..] if !rest.is_empty() => {
                (Some(decode(namespace)), rest)
            }
            _ => (None, rest),
        };
        Self {
            key: format!("{}?{query}", uri.path()),
            namespace,
            resource: rest.first().copied().unwrap_or_default().to_owned(),
            name: rest.get(1).map(|name| decode(name)),
            parameters: pairs
                .iter()
                .map(|(key, value)| ((*key).to_owned(), decode(value)))
                .collect(),
        }
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        let (_, value) = self.parameters.iter().find(|(key, _)| key == name)?;
        Some(value)
    }

    /// Returns `namespace/pod/container` if this is a request for a log.
    pub(super) fn log_key(&self) -> Option<String> {
        Some(format!(
            "{}/{}/{}",
            self.namespace.as_ref()?,
            self.name.as_ref()?,
            self.parameter("container")?
        ))
    }
}
