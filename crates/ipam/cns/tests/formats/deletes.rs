use std::fs;

use fairlead_cns::deletes::AsyncDeletes;

use crate::fake::{ID, SHORT, sandbox};

#[test]
fn a_file_names_its_sandbox_whether_empty_or_filled() {
    let root = tempfile::tempdir().unwrap();
    let dir = root.path().join("azure-vnet/deleteIDs");
    let deletes = AsyncDeletes::new(&dir);
    deletes.create().unwrap();
    fs::create_dir(dir.join("folder")).unwrap();
    for (content, interface) in [("", ""), (SHORT, SHORT), ("\0\0\0", ""), (&"x".repeat(4096), "")] {
        fs::write(dir.join(ID), content).unwrap();
        let [pending] = &deletes.list().unwrap()[..] else {
            panic!("one file is there")
        };
        assert_eq!(pending.sandbox, sandbox(ID, interface));
        assert!(pending.sandbox.is(&sandbox(ID, SHORT)) && pending.sandbox.is(&sandbox(ID, "")));
        fs::write(dir.join(ID), SHORT).unwrap();
        deletes.forget(pending).unwrap();
        deletes.forget(pending).unwrap();
        assert_eq!(deletes.list().unwrap(), []);
    }
    fs::remove_dir_all(&dir).unwrap();
    assert_eq!(deletes.list().unwrap(), []);
    assert!(dir.is_dir());
}

#[test]
fn a_file_rewritten_for_another_interface_is_not_forgotten() {
    let dir = tempfile::tempdir().unwrap();
    let deletes = AsyncDeletes::new(dir.path());
    fs::write(dir.path().join(ID), SHORT).unwrap();
    let listed = deletes.list().unwrap();
    fs::write(dir.path().join(ID), "3f813b02-eth1").unwrap();
    deletes.forget(&listed[0]).unwrap();
    assert_eq!(deletes.list().unwrap()[0].sandbox, sandbox(ID, "3f813b02-eth1"));
}
