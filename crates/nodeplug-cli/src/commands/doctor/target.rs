//! Parses what `doctor` should examine, as kubectl spells it.

use nodeplug_ops::doctor::{ObjectName, OwnerKind, Target};
use nodeplug_util::spelling::closest_match;
use nodeplug_wire::names::check_node_name;

/// Each type's short name, and its name in the singular.
const TYPES: [(&str, &str); 9] = [
    ("po", "pod"),
    ("pvc", "persistentvolumeclaim"),
    ("pv", "persistentvolume"),
    ("no", "node"),
    ("deploy", "deployment"),
    ("rs", "replicaset"),
    ("sts", "statefulset"),
    ("ds", "daemonset"),
    ("job", "job"),
];

/// Parses `NAME`, `TYPE/NAME` or `TYPE NAME`.
pub(super) fn parse(words: &[String], namespace: Option<&str>) -> Result<Target, String> {
    let text = words.join("/");
    let (type_name, name) = text.split_once('/').unwrap_or(("pod", &text));
    // `kubectl get -o name` prints a Deployment as `deployment.apps/NAME`.
    let plain_type = type_name
        .split('.')
        .next()
        .unwrap_or_default()
        .to_lowercase();
    let is_named = |(short, long): &&(&str, &str)| {
        [*short, *long, &format!("{long}s")].contains(&plain_type.as_str())
    };
    let Some((short, _)) = TYPES.iter().find(is_named) else {
        return Err(unknown_type_error(type_name, name));
    };
    // The names of all these types follow the same rule as a node's.
    check_node_name(name).map_err(|_| {
        format!("{name:?} is not the name of an object; expected NAME or TYPE/NAME, in lower case")
    })?;

    let object = ObjectName {
        namespace: namespace.map(String::from),
        name: name.to_owned(),
    };
    Ok(match *short {
        "po" => Target::Pod(object),
        "pvc" => Target::Claim(object),
        "pv" => Target::Volume(object.name),
        "no" => Target::Node(object.name),
        "deploy" => Target::Owner(OwnerKind::Deployment, object),
        "rs" => Target::Owner(OwnerKind::ReplicaSet, object),
        "sts" => Target::Owner(OwnerKind::StatefulSet, object),
        "ds" => Target::Owner(OwnerKind::DaemonSet, object),
        _ => Target::Owner(OwnerKind::Job, object),
    })
}

fn unknown_type_error(type_name: &str, name: &str) -> String {
    let known = TYPES.iter().flat_map(|(short, long)| [*short, *long]);
    match closest_match(type_name, known) {
        Some(closest) => {
            format!("doctor does not know the type {type_name:?}; did you mean {closest}?")
        }
        None => format!(
            "doctor does not know the type {type_name:?}; it examines a pod, pvc, pv, node, deploy, rs, sts, ds or job. For the pod {name:?} in a namespace, use -n"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_words(text: &str) -> Result<Target, String> {
        parse(
            &Vec::from_iter(text.split(' ').map(String::from)),
            Some("shop"),
        )
    }

    #[test]
    fn each_of_kubectls_spellings_is_understood() {
        let web = ObjectName {
            namespace: Some("shop".into()),
            name: "web".into(),
        };
        for text in [
            "deploy/web",
            "deployment web",
            "Deployments/web",
            "deployment.apps/web",
        ] {
            assert_eq!(
                parse_words(text),
                Ok(Target::Owner(OwnerKind::Deployment, web.clone()))
            );
        }
        assert_eq!(parse_words("web"), Ok(Target::Pod(web)));
        assert_eq!(parse_words("node/a.b"), Ok(Target::Node("a.b".into())));
    }

    #[test]
    fn an_unknown_type_gets_the_nearest_one_or_the_flag_for_a_namespace() {
        assert!(
            parse_words("depoly/web")
                .unwrap_err()
                .contains("did you mean deploy?")
        );
        assert!(parse_words("shop/web").unwrap_err().contains("use -n"));
    }
}
