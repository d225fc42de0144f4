//! Tests of TLS connections over loopback.

use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::fs::PermissionsExt;
use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use super::*;
use crate::testing::{hosts, listen};

mod trust;

const TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn a_client_that_shows_no_certificate_gets_no_byte() {
    let (_folder, [host]) = hosts(["127.0.0.1"]);
    let listener = listen(Some(&host));
    listener.serve("test", TIMEOUT, |stream| _ = (&stream).write_all(b"secret")).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(
        Tls::read_certificates(&host.folder().join(Tls::AUTHORITY)).unwrap(),
    );
    let client = rustls::ClientConfig::builder_with_provider(Tls::provider())
        .with_safe_default_protocol_versions();
    let client = client.unwrap().with_root_certificates(roots).with_no_client_auth();
    let session = rustls::ClientConnection::new(client.into(), "127.0.0.1".try_into().unwrap());
    let socket = listener.endpoint().connect(TIMEOUT).unwrap();
    let mut stream = rustls::StreamOwned::new(session.unwrap(), socket);
    assert!(stream.read(&mut [0]).unwrap_err().to_string().contains("CertificateRequired"));
}

#[test]
fn a_stream_is_full_duplex_and_not_blocked_by_a_stalled_handshake() {
    let (_folder, [host]) = hosts(["127.0.0.1"]);
    let listener = listen(Some(&host));
    listener
        .serve("echo", TIMEOUT, |stream| _ = std::io::copy(&mut &stream, &mut &stream))
        .unwrap();
    let _stalled = listener.endpoint().connect(TIMEOUT).unwrap();
    let stream = Stream::connect(listener.endpoint(), Some(&host), TIMEOUT).unwrap();
    // More than the sockets' buffers hold.
    let (mut sent, mut echo) = (vec![0; 32 << 20], vec![0; 32 << 20]);
    fastrand::Rng::with_seed(1).fill(&mut sent);
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).unwrap());
        (&stream).read_exact(&mut echo).unwrap();
    });
    assert!(echo == sent);
}

#[test]
fn buffered_input_is_reported_until_it_is_read() {
    let (_folder, [host]) = hosts(["127.0.0.1"]);
    let listener = listen(Some(&host));
    listener.serve("test", TIMEOUT, |stream| _ = (&stream).write_all(b"ab")).unwrap();
    let stream = Stream::connect(listener.endpoint(), Some(&host), TIMEOUT).unwrap();
    for has_more in [true, false] {
        (&stream).read_exact(&mut [0]).unwrap();
        assert_eq!(stream.has_buffered_input(), has_more);
    }
}

#[test]
fn input_that_has_yet_to_be_decrypted_counts_as_buffered() {
    let (_folder, [host]) = hosts(["127.0.0.1"]);
    let listener = listen(Some(&host));
    let (sender, accepted) = mpsc::channel();
    listener.serve("test", TIMEOUT, move |stream| sender.send(stream).unwrap()).unwrap();
    let stream = Stream::connect(listener.endpoint(), Some(&host), TIMEOUT).unwrap();
    let server = accepted.recv_timeout(TIMEOUT).unwrap();
    // The second record is larger than what rustls takes in at once.
    (&server).write_all(b"a").and_then(|()| (&server).write_all(&[0; 8192])).unwrap();
    while stream.socket().peek(&mut [MaybeUninit::uninit(); 8192]).unwrap() < 8192 {}
    (&stream).read_exact(&mut [0]).unwrap();
    assert!(stream.has_buffered_input());
}

#[test]
fn a_connection_counts_against_the_limit_while_it_is_served_with_and_without_tls() {
    let (_folder, [host]) = hosts(["127.0.0.1"]);
    for tls in [Some(&host), None] {
        let listener = listen(tls).with_max_connections(1);
        listener
            .serve("echo", TIMEOUT, |stream| _ = std::io::copy(&mut &stream, &mut &stream))
            .unwrap();
        let ping = || {
            let stream = Stream::connect(listener.endpoint(), tls, TIMEOUT)?;
            (&stream).write_all(b"a").and_then(|()| (&stream).read_exact(&mut [0])).map(|()| stream)
        };
        let _first = ping().unwrap();
        assert!(ping().is_err());
    }
}

#[test]
fn a_handshake_that_trickles_is_ended() {
    let (_folder, [host]) = hosts(["127.0.0.1"]);
    let listener = listen(Some(&host));
    listener.serve("test", Duration::from_millis(200), |_| panic!("it has got in")).unwrap();
    let mut socket = listener.endpoint().connect(TIMEOUT).unwrap();
    // The header of a handshake record of 4 KiB, of which at most 3,000 bytes follow.
    socket.write_all(&[22, 3, 1, 16, 0]).unwrap();
    assert!((0..3000).any(|_| {
        thread::sleep(Duration::from_millis(20));
        socket.write_all(&[0]).is_err()
    }));
}

#[test]
fn keys_are_created_private_and_bad_keys_and_names_are_refused() {
    let (folder, [host, other]) = hosts(["a", "b"]);
    let key = host.folder().join(Tls::KEY);
    for path in [&key, host.folder(), &folder.path().join("ca-key.pem")] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let load_error = || Tls::load(host.folder()).unwrap_err().to_string();
    fs::copy(other.folder().join(Tls::KEY), &key).unwrap();
    assert!(load_error().contains("KeyMismatch"), "{}", load_error());
    fs::set_permissions(&key, PermissionsExt::from_mode(0o644)).unwrap();
    assert!(load_error().contains("every user has access"));
    for (name, cause) in [("a", "exists"), ("../a", "neither"), ("", "neither")] {
        let result = Authority::open_or_create(folder.path()).unwrap().add_host(&[name.into()], 1);
        assert!(result.unwrap_err().to_string().contains(cause));
    }
}
