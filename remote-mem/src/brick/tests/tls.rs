//! Tests of bricks and their clients with TLS.

use std::fs;
use std::time::Duration;

use net::Tls;
use net::testing::{hosts, listen};

use crate::{Brick, BrickClient, BrickSettings, SEGMENT_SIZE};

const TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn a_brick_and_its_client_each_require_a_certificate_from_their_authority() {
    let (_ours, [here, elsewhere]) = hosts(["127.0.0.1", "other"]);
    let (_theirs, [foreign]) = hosts(["127.0.0.1"]);
    // The impostor trusts our authority, but its own certificate comes from another.
    fs::copy(here.folder().join(Tls::AUTHORITY), foreign.folder().join(Tls::AUTHORITY)).unwrap();
    let impostor = Tls::load(foreign.folder()).unwrap();
    for (brick, client, expected) in [
        (Some(&here), Some(&elsewhere), "1 free"),
        (Some(&here), Some(&impostor), "refused our certificate"),
        (Some(&impostor), Some(&here), "invalid peer certificate"),
        (Some(&elsewhere), Some(&here), "not valid for name"),
        (Some(&here), None, "it wants TLS"),
        (None, Some(&here), "does not speak TLS"),
    ] {
        let brick = Brick::start(BrickSettings::new(SEGMENT_SIZE), vec![listen(brick)]).unwrap();
        let status = BrickClient::new(brick.url(), TIMEOUT).with_tls(client.cloned()).status();
        let found = status.map_or_else(
            |error| error.to_string(),
            |status| format!("{} free", status.free_segments),
        );
        assert!(found.contains(expected), "{found}");
    }
}
