//! The table of QMP commands, and the dispatch of a request to its handler.

use serde_json::json;

use super::arguments::Arguments;
use super::error::{QmpError, QmpResult};
use super::monitor::Monitor;
use super::{block, descriptors, hotplug, introspection, migration, objects, queries};

/// A command's handler.
enum Command {
    /// Takes no arguments, and returns a value.
    Query(fn(&Monitor) -> QmpResult),
    /// Takes no arguments, and returns nothing.
    Action(fn(&Monitor) -> Result<(), QmpError>),
    /// Takes the arguments with these names, and returns nothing.
    WithArguments(&'static [&'static str], fn(&Monitor, Arguments) -> Result<(), QmpError>),
    /// Takes the arguments with these names, and returns a value.
    Lookup(&'static [&'static str], fn(&Monitor, Arguments) -> QmpResult),
    /// Takes the properties of a command-line option, and returns nothing.
    WithProperties(fn(&Monitor, Arguments) -> Result<(), QmpError>),
}

use Command::{Action, Lookup, Query, WithArguments, WithProperties};

const COMMANDS: &[(&str, Command)] = &[
    ("query-version", Query(|_| Ok(queries::version()))),
    ("query-commands", Query(|_| Ok(names().map(|name| json!({ "name": name })).collect()))),
    ("query-status", Query(queries::status)),
    ("query-name", Query(queries::name)),
    ("query-kvm", Query(|_| Ok(json!({ "enabled": true, "present": true })))),
    ("query-cpus-fast", Query(queries::cpus)),
    ("query-target", Query(|_| Ok(json!({ "arch": "x86_64" })))),
    ("query-iothreads", Query(|_| Ok(json!([])))),
    ("query-jobs", Query(|_| Ok(json!([])))),
    ("query-tpm-models", Query(|_| Ok(json!([])))),
    ("query-tpm-types", Query(|_| Ok(json!([])))),
    ("query-chardev", Query(queries::chardevs)),
    ("query-qmp-schema", Query(introspection::schema)),
    ("query-cpu-definitions", Query(introspection::cpu_models)),
    ("query-machines", Query(introspection::machines)),
    ("query-command-line-options", Query(introspection::options)),
    ("qom-list-types", Query(introspection::list_types)),
    ("qom-list-properties", Lookup(&["typename"], introspection::list_object_properties)),
    ("device-list-properties", Lookup(&["typename"], introspection::list_properties)),
    ("qom-list", Lookup(&["path"], objects::list)),
    ("qom-get", Lookup(&["path", "property"], objects::get)),
    ("qom-set", WithArguments(&["path", "property", "value"], objects::set)),
    ("query-block", Query(block::query)),
    ("query-named-block-nodes", Lookup(&["flat"], block::query_nodes)),
    ("query-blockstats", Lookup(&["query-nodes"], block::query_statistics)),
    ("blockdev-add", WithProperties(hotplug::add_node)),
    ("blockdev-del", WithArguments(&["node-name"], hotplug::delete_node)),
    ("netdev_add", WithProperties(hotplug::add_netdev)),
    ("netdev_del", WithArguments(&["id"], hotplug::delete_netdev)),
    ("object-add", WithProperties(hotplug::add_object)),
    ("object-del", WithArguments(&["id"], hotplug::delete_object)),
    ("device_add", WithProperties(hotplug::add_device)),
    ("device_del", WithArguments(&["id"], hotplug::delete_device)),
    ("closefd", WithArguments(&["fdname"], descriptors::close)),
    ("query-balloon", Query(queries::balloon)),
    ("query-memory-size-summary", Query(queries::memory_size)),
    ("query-migrate", Query(migration::query)),
    ("query-migrate-parameters", Query(migration::query_parameters)),
    ("query-migrate-capabilities", Query(migration::query_capabilities)),
    ("stop", Action(|monitor| Ok(monitor.vmm.pause()?))),
    ("cont", Action(|monitor| Ok(monitor.vmm.resume()?))),
    ("system_reset", Action(|monitor| Ok(monitor.vmm.reset()?))),
    ("system_powerdown", Action(|monitor| Ok(monitor.vmm.press_power_button()?))),
    ("quit", Action(quit)),
    ("balloon", WithArguments(&["value"], balloon)),
    ("migrate", WithArguments(&["uri", "detach", "blk", "inc", "resume"], migration::send)),
    ("migrate-incoming", WithArguments(&["uri"], migration::receive)),
    ("migrate-start-postcopy", Action(migration::start_postcopy)),
    ("migrate_cancel", Action(migration::cancel)),
    (
        "migrate-set-parameters",
        WithArguments(&["downtime-limit", "max-bandwidth"], migration::set_parameters),
    ),
    ("migrate-set-capabilities", WithArguments(&["capabilities"], migration::set_capabilities)),
];

/// Returns every command's name with those of its arguments, also for the two that the session handles.
pub(super) fn signatures() -> impl Iterator<Item = (&'static str, &'static [&'static str])> {
    let signatures = COMMANDS.iter().map(|(name, command)| match command {
        WithArguments(arguments, _) | Lookup(arguments, _) => (*name, *arguments),
        _ => (*name, &[][..]),
    });
    signatures.chain([("qmp_capabilities", &["enable"][..]), ("getfd", &["fdname"])])
}

/// Returns the name of every command.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    signatures().map(|(name, _)| name)
}

/// Runs the command `name`. Fails with `CommandNotFound` if there is no such command.
pub(super) fn execute(monitor: &Monitor, name: &str, arguments: Arguments) -> QmpResult {
    let unknown =
        || QmpError::new("CommandNotFound", format!("The command {name} has not been found"));
    match COMMANDS.iter().find(|(known, _)| *known == name).ok_or_else(unknown)?.1 {
        Query(query) => arguments.finish().and_then(|()| query(monitor)),
        Action(action) => arguments.finish().and_then(|()| action(monitor)).map(|()| json!({})),
        WithArguments(names, handler) => arguments
            .allow_only(names)
            .and_then(|()| handler(monitor, arguments))
            .map(|()| json!({})),
        Lookup(names, handler) => {
            arguments.allow_only(names).and_then(|()| handler(monitor, arguments))
        }
        WithProperties(handler) => handler(monitor, arguments).map(|()| json!({})),
    }
}

/// Handles `quit` by emitting `SHUTDOWN`. The session stops the VMM once it has queued the reply.
fn quit(monitor: &Monitor) -> Result<(), QmpError> {
    monitor.events.emit_shutdown("host-qmp-quit");
    Ok(())
}

/// Handles `balloon`, whose `value` is the size that the guest should have, in bytes.
fn balloon(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    let bytes: i64 = arguments.required("value")?;
    // The query fails if the VM has no balloon.
    queries::balloon(monitor)?;
    let bytes = usize::try_from(bytes).ok().filter(|bytes| *bytes > 0);
    let bytes = bytes.ok_or(QmpError::generic("Parameter 'value' expects a size"))?;
    // Record the current size first. Otherwise a VM that has only just started or arrived would
    // have no size to compare with, and would emit no `BALLOON_CHANGE`.
    monitor.events.poll_balloon(&monitor.vmm);
    Ok(monitor.vmm.set_size(bytes.div_ceil(1 << 20))?)
}
