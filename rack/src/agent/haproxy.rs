//! HAProxy's configuration and its runtime API, as of version 2.6. Its `management.txt` has the commands.
//!
//! The configuration has no servers, so it never changes, and HAProxy is never reloaded. A member with a
//! weight of 0 gets no new connections, as while it is drained or has yet to pass a health check.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::messages::{BalancerReport, DesiredBalancer, Health, ServerReport};

/// The name of the runtime API's socket, in HAProxy's working folder.
const SOCKET: &str = "admin";
const TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the configuration of a balancer. With a `user`, HAProxy becomes that one in the folder `empty`.
pub(super) fn configuration(desired: &DesiredBalancer, user: Option<u32>) -> String {
    let DesiredBalancer { address, port, timeout_ms, .. } = desired;
    let (connect_ms, check_ms) = (timeout_ms / 5, timeout_ms / 2);
    let jail = user
        .map(|user| format!("  chroot empty\n  uid {user}\n  gid {user}\n"))
        .unwrap_or_default();
    let (mode, http) = match &desired.health_check {
        Some(path) => (
            "http",
            format!(
                "  option httpchk GET {path}\n  option forwardfor\n  retry-on conn-failure empty-response\n  \
             http-request disable-l7-retry unless METH_GET\n"
            ),
        ),
        None => ("tcp", String::new()),
    };
    format!(
        "global
  stats socket unix@{SOCKET} mode 600 level admin
  fd-hard-limit 65536
{jail}defaults
  mode {mode}
  timeout connect {connect_ms}ms
  timeout check {check_ms}ms
  timeout client 1h
  timeout server 1h
  timeout http-keep-alive 1m
frontend group
  bind {address}:{port}
  default_backend members
backend members
  balance leastconn
  retries 3
  option redispatch 1
{http}"
    )
}

/// One line of `show stat`, by the names of its columns.
type Row<'a> = BTreeMap<&'a str, &'a str>;

fn parse_statistics(csv: &str) -> Vec<Row<'_>> {
    let mut lines = csv.trim_start_matches("# ").lines().filter(|line| !line.is_empty());
    let columns = lines.next().unwrap_or_default();
    lines.map(|line| columns.split(',').zip(line.split(',')).collect()).collect()
}

fn column<'a>(row: &Row<'a>, name: &str) -> &'a str {
    row.get(name).copied().unwrap_or_default()
}

fn server_report(row: &Row) -> ServerReport {
    let is_draining = column(row, "weight") == "0";
    let health = match column(row, "status") {
        status if status.starts_with("DOWN") => Health::Down,
        "MAINT" => Health::Unknown,
        _ if !is_draining || column(row, "check_status").contains("OK") => Health::Up,
        _ => Health::Unknown,
    };
    ServerReport { health, is_draining, connections: column(row, "scur").parse().unwrap_or(0) }
}

/// Returns the commands that bring the `servers` of HAProxy closer to `desired`.
fn commands(desired: &DesiredBalancer, servers: &BTreeMap<&str, &Row>) -> Vec<String> {
    let mut commands = Vec::new();
    for (name, server) in &desired.servers {
        let (id, row) = (format!("members/{name}"), servers.get(&**name));
        let Some(row) = row.filter(|row| column(row, "status") != "MAINT") else {
            let (address, port, interval_ms) =
                (server.address, desired.port, desired.timeout_ms / 10);
            let add = format!(
                "add server {id} {address}:{port} weight 0 check inter {interval_ms}ms rise 1 fall 3"
            );
            commands.extend([add, format!("enable health {id}"), format!("enable server {id}")]);
            continue;
        };
        match (server.is_draining, server_report(row)) {
            (true, ServerReport { is_draining: false, .. }) => {
                commands.push(format!("set weight {id} 0"))
            }
            (false, ServerReport { is_draining: true, health: Health::Up, .. }) => {
                commands.push(format!("set weight {id} 1"))
            }
            _ => {}
        }
    }
    for name in
        servers.keys().filter(|name| desired.servers.keys().all(|wanted| **wanted != ***name))
    {
        let steps = ["disable server", "shutdown sessions server", "del server"];
        commands.extend(steps.map(|step| format!("{step} members/{name}")));
    }
    commands
}

/// Runs one command in the HAProxy whose working folder is `folder`, and returns its output.
fn call(folder: &Path, command: &str) -> io::Result<String> {
    let mut socket = UnixStream::connect(folder.join(SOCKET))?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.write_all(format!("{command}\n").as_bytes())?;
    io::read_to_string(socket)
}

/// Returns the state of the HAProxy in `folder`, and then takes the next step toward `desired`.
pub(super) fn reconcile(folder: &Path, desired: &DesiredBalancer) -> io::Result<BalancerReport> {
    let statistics = call(folder, "show stat")?;
    let rows = parse_statistics(&statistics);
    let of_type = |kind| rows.iter().filter(move |row| column(row, "type") == kind);
    let (mut frontends, servers) = (of_type("0"), of_type("2"));
    let servers = BTreeMap::from_iter(servers.map(|row| (column(row, "svname"), row)));
    for command in commands(desired, &servers) {
        let answer = call(folder, &command)?;
        log::debug!("{command}: {}", answer.trim());
    }
    Ok(BalancerReport {
        connections: frontends.next().and_then(|row| column(row, "scur").parse().ok()).unwrap_or(0),
        servers: servers
            .iter()
            .filter_map(|(name, row)| Some((name.parse().ok()?, server_report(row))))
            .collect(),
        problem: None,
    })
}
