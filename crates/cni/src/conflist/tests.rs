use serde_json::json;

use super::*;

const USUAL: &str = "00-policy.fairlead.conflist";
const REAL: &str = "10-real.conflist";

fn settings() -> Settings {
    Settings {
        socket: "/run/a.sock".into(),
        state_dir: "/var/lib/a".into(),
        exempt_namespaces: ["kube-system".into()].into(),
    }
}

fn list(types: &[&str]) -> Value {
    let plugins: Vec<_> = types.iter().map(|name| json!({"type": name})).collect();
    json!({"cniVersion": "0.3.0", "name": "pods", "plugins": plugins})
}

fn dir<const N: usize>(files: [(&str, Value); N]) -> ConfigDir {
    files
        .into_iter()
        .map(|(name, content)| (name.into(), Ok(content)))
        .collect()
}

/// Carries out one plan, and checks that it leaves nothing to do.
fn settle(dir: &mut ConfigDir) -> Option<Problem> {
    let Plan {
        write,
        remove,
        problem,
        ..
    } = plan(dir, &settings());
    assert!(
        remove
            .iter()
            .chain(write.iter().map(|(name, _)| name))
            .all(|name| is_ours(name))
    );
    dir.extend(write.map(|(name, content)| (name, Ok(content))));
    dir.retain(|name, _| !remove.contains(name));
    let again = plan(dir, &settings());
    assert_eq!((again.write, again.remove), (None, vec![]));
    problem
}

fn first(dir: &ConfigDir) -> &Value {
    dir.values().next().unwrap().as_ref().unwrap()
}

fn types(list: &Value) -> Vec<&str> {
    list["plugins"]
        .as_array()
        .unwrap()
        .iter()
        .map(|plugin| plugin["type"].as_str().unwrap())
        .collect()
}

#[test]
fn the_first_file_is_mirrored_whole_but_for_versions_that_we_do_not_speak() {
    let main = json!({"type": "ptp", "ipam": {"type": "host-local"}});
    let real = json!({"cniVersion": "1.0.0", "cniVersions": ["1.1.0", "2.0.0"], "name": "pods",
        "disableGC": true, "plugins": [main]});
    let mut files = dir([(REAL, real), ("99-other.conflist", list(&["loopback"]))]);
    assert_eq!(settle(&mut files), None);
    let ours = json!({"type": "fairlead", "socket": "/run/a.sock", "exemptNamespaces": ["kube-system"],
        "stateDir": "/var/lib/a", "mirrorOf": REAL});
    let expected = json!({"cniVersion": "1.0.0", "cniVersions": ["1.1.0"], "name": "pods", "disableGC": true,
        "plugins": [main, ours]});
    assert_eq!(*files[USUAL].as_ref().unwrap(), expected);
}

#[test]
fn a_single_plugin_becomes_a_list_under_a_name_that_sorts_first() {
    let mut files = ConfigDir::new();
    for name in ["10-a.conf", "00-bridge.json", "00-0.conf", "0-a.conf", "+.conf"] {
        files.insert(
            name.into(),
            Ok(json!({"cniVersion": "0.4.0", "name": "pods", "type": name})),
        );
        assert_eq!(settle(&mut files), None);
        assert_eq!(types(first(&files)), [name, "fairlead"]);
        assert_eq!(files.keys().filter(|name| is_ours(name)).count(), 1);
    }
}

#[test]
fn a_chain_made_by_hand_is_a_real_file_and_runs_the_plugin_once() {
    let mut files = dir([("10-fairlead.conflist", list(&["ptp", "fairlead", "portmap"]))]);
    assert_eq!(settle(&mut files), None);
    assert_eq!(types(first(&files)), ["ptp", "portmap", "fairlead"]);
}

#[test]
fn an_unusable_real_file_leaves_the_last_mirror_and_is_not_passed_over() {
    let old = json!({"cniVersion": "0.2.0", "name": "pods", "plugins": [{"type": "ptp"}]});
    let cases = [
        (Err(Arc::new(io::Error::other("cut short"))), "cut short"),
        (Ok(old), "\"0.2.0\""),
        (Ok(list(&[])), "no plugin"),
        (Ok(list(&[""])), "no type"),
        (Ok(json!([1])), "no name"),
    ];
    for (content, cause) in cases {
        let mut files = dir([(REAL, list(&["ptp"])), ("99-other.conflist", list(&["loopback"]))]);
        settle(&mut files);
        files.insert(REAL.into(), content);
        assert!(settle(&mut files).unwrap().to_string().contains(cause), "{cause}");
        assert_eq!(types(first(&files)), ["ptp", "fairlead"]);
    }
}

#[test]
fn a_vanished_file_is_worth_a_wait_unless_another_has_got_ahead_of_ours() {
    let mut files = dir([(REAL, list(&["ptp"]))]);
    settle(&mut files);
    assert!(!plan(&files, &settings()).source_vanished);
    files.remove(REAL);
    let waiting = plan(&files, &settings());
    assert_eq!(
        (waiting.source_vanished, waiting.remove),
        (true, vec![USUAL.into()])
    );
    files.insert("00-early.conflist".into(), Ok(list(&["bridge"])));
    assert!(!plan(&files, &settings()).source_vanished);
}

#[test]
fn multus_is_left_to_wrap_ours() {
    let multus = "00-multus.conf";
    let by_path = |file| json!({"type": "multus-shim", "clusterNetwork": format!("/etc/cni/net.d/{file}")});
    let mut files = dir([(multus, by_path(REAL)), (REAL, list(&["ptp"]))]);
    assert_eq!(
        settle(&mut files),
        Some(Problem::Bypassed {
            file: multus.into(),
            ours: USUAL.into()
        })
    );
    assert_eq!(files.keys().collect::<Vec<_>>(), [multus, USUAL, REAL]);

    let by_copy = json!({"type": "multus", "delegates": [files[USUAL].as_ref().unwrap()]});
    for restarted in [by_path(USUAL), by_copy] {
        files.insert(multus.into(), Ok(restarted));
        assert_eq!(plan(&files, &settings()), Plan::default());
    }
}

#[test]
fn a_tool_that_mirrors_the_first_file_ends_up_ahead_with_both_plugins() {
    let theirs = "01-gateway.conflist";
    let mirror_first = |files: &mut ConfigDir| {
        let mut copy = files
            .iter()
            .find(|(name, _)| *name != theirs)
            .unwrap()
            .1
            .clone()
            .unwrap();
        let plugins = copy["plugins"].as_array_mut().unwrap();
        plugins.retain(|plugin| plugin["type"] != "gateway");
        plugins.insert(1, json!({"type": "gateway"}));
        files.insert(theirs.into(), Ok(copy));
    };
    let mut files = ConfigDir::new();
    for main in ["ptp", "bridge"] {
        files.insert(REAL.into(), Ok(list(&[main])));
        for _ in 0..3 {
            mirror_first(&mut files);
            assert_eq!(settle(&mut files), None);
        }
        assert_eq!(types(first(&files)), [main, "gateway", "fairlead"]);
        mirror_first(&mut files);
        assert_eq!(plan(&files, &settings()), Plan::default());
    }
}

#[test]
fn a_plugin_that_appends_itself_to_ours_stays_and_runs_once() {
    let mut files = dir([(REAL, list(&["ptp", "mesh"]))]);
    settle(&mut files);
    let plugins = files.get_mut(USUAL).unwrap().as_mut().unwrap()["plugins"]
        .as_array_mut()
        .unwrap();
    plugins.swap(1, 2);
    assert_eq!(types(first(&files)), ["ptp", "fairlead", "mesh"]);
    assert_eq!(plan(&files, &settings()), Plan::default());

    files.insert(REAL.into(), Ok(list(&["bridge", "mesh"])));
    settle(&mut files);
    assert_eq!(types(first(&files)), ["bridge", "fairlead", "mesh"]);
}

#[test]
fn a_network_that_gets_its_addresses_from_this_agent_needs_no_mirror() {
    let asking = |socket: &str| {
        let mut real = list(&["ptp", "portmap"]);
        real["plugins"][0]["ipam"] = json!({"type": "fairlead", "socket": socket});
        real
    };
    let mut files = dir([(REAL, asking("/run/another.sock"))]);
    assert_eq!(
        (settle(&mut files), types(first(&files))),
        (None, vec!["ptp", "portmap", "fairlead"])
    );

    files.insert(REAL.into(), Ok(asking("/run/a.sock")));
    let mut with_mesh = files.clone();
    let mut wrapped = files.clone();
    assert_eq!((settle(&mut files), files.len()), (None, 1));

    let ours = with_mesh.get_mut(USUAL).unwrap().as_mut().unwrap();
    ours["plugins"]
        .as_array_mut()
        .unwrap()
        .push(json!({"type": "mesh"}));
    wrapped.insert(
        "00-multus.conf".into(),
        Ok(json!({"type": "multus", "clusterNetwork": USUAL})),
    );
    for mut files in [with_mesh, wrapped] {
        assert_eq!((settle(&mut files), files.contains_key(USUAL)), (None, true));
    }
}
