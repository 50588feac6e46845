//! Records as people and other tools save them.

use super::{Files, flow, record, shop};

#[test]
fn a_record_reads_the_same_however_it_was_saved() {
    let flows = [
        flow("shop/web", "shop/api", "8080/tcp"),
        flow("shop/api", "shop/db", "5432/tcp"),
    ];
    let files = Files::new(&shop(), &record(&flows));
    let clean = files.suggest("");
    assert_eq!(clean.code, 0, "{clean:?}");

    let text = format!("{:#}\n", record(&flows));
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for saved in [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into_bytes(),
        format!("{:#}\n{}", record(&flows[..1]), record(&flows[1..])).into_bytes(),
        text.replace("T00:00:00Z", " 05:30:00.25+05:30").into_bytes(),
    ] {
        files.write("flows.json", saved);
        assert_eq!(files.suggest(""), clean);
    }

    for (saved, cause) in [
        ("\n".into(), "is empty"),
        (format!("{text}{}", &text[..100]), "is cut short"),
        (text.replace("00Z", "00"), "\"2026-01-01T00:00:00\" is not a time"),
        (text.replace("\"kind\"", "\"type\""), "and its `kind`"),
    ] {
        files.write("flows.json", saved);
        let printed = files.suggest("");
        assert!(printed.code == 2 && printed.err.contains(cause), "{printed:?}");
    }
}
