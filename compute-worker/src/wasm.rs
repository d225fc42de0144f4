//! Runs WebAssembly modules, with Wasmtime. `docs/shared-memory.md` has the interface for modules.

use compute::{Call, Data, Engine, Error, Function, MAX_OUTPUT_SIZE, Output};
use wasmtime::{
    Caller, Config, Extern, Linker, Module, Store, StoreLimits, StoreLimitsBuilder, Trap,
    WasmBacktraceDetails,
};

/// The name of the module from which a function imports.
const IMPORTS: &str = "brickvm";
const MAX_TABLE_ELEMENTS: usize = 1 << 16;
/// The most characters of an error. The runtime's may quote a whole line of the module.
const MAX_MESSAGE_LEN: usize = 500;

/// What a module's imports work on.
struct Host {
    data: Box<dyn Data>,
    size: usize,
    argument: Vec<u8>,
    output: Vec<u8>,
    limits: StoreLimits,
}

/// Returns the `length` bytes at `pointer` in the caller's memory, and the host.
fn borrow<'a>(
    caller: &'a mut Caller<Host>,
    pointer: u32,
    length: u32,
) -> Result<(&'a mut [u8], &'a mut Host), Error> {
    let memory = caller.get_export("memory").and_then(Extern::into_memory);
    let memory = memory.ok_or(Error::Module("it does not export its memory as `memory`".into()))?;
    let (bytes, host) = memory.data_and_store_mut(caller);
    let (pointer, length) = (pointer as usize, length as usize);
    Error::check_range(pointer, length, bytes.len(), "module's memory")?;
    Ok((&mut bytes[pointer..][..length], host))
}

fn to_index(offset: u64) -> usize {
    offset.try_into().unwrap_or(usize::MAX)
}

/// Defines all that a module can import. It has no other way to the outside.
fn define_imports(linker: &mut Linker<Host>) -> wasmtime::Result<()> {
    let size = |caller: Caller<Host>| caller.data().size as u64;
    let read = |mut caller: Caller<Host>, offset: u64, pointer: u32, length: u32| {
        let (bytes, host) = borrow(&mut caller, pointer, length)?;
        wasmtime::Result::<()>::Ok(host.data.read(to_index(offset), bytes)?)
    };
    let write = |mut caller: Caller<Host>, offset: u64, pointer: u32, length: u32| {
        let (bytes, host) = borrow(&mut caller, pointer, length)?;
        wasmtime::Result::<()>::Ok(host.data.write(to_index(offset), bytes)?)
    };
    let argument = |mut caller: Caller<Host>, pointer: u32, capacity: u32| {
        let (bytes, host) = borrow(&mut caller, pointer, capacity)?;
        bytes.iter_mut().zip(&host.argument).for_each(|(to, from)| *to = *from);
        wasmtime::Result::<u32>::Ok(host.argument.len().try_into()?)
    };
    let output = |mut caller: Caller<Host>, pointer: u32, length: u32| {
        let (bytes, host) = borrow(&mut caller, pointer, length)?;
        Error::check_size(host.output.len() + bytes.len(), MAX_OUTPUT_SIZE, "output")?;
        host.output.extend_from_slice(bytes);
        wasmtime::Result::<()>::Ok(())
    };
    linker
        .func_wrap(IMPORTS, "size", size)?
        .func_wrap(IMPORTS, "read", read)?
        .func_wrap(IMPORTS, "write", write)?
        .func_wrap(IMPORTS, "argument", argument)?
        .func_wrap(IMPORTS, "output", output)?;
    Ok(())
}

fn message(error: &wasmtime::Error) -> String {
    let text = format!("{error:#}");
    Vec::from_iter(text.split_whitespace()).join(" ").chars().take(MAX_MESSAGE_LEN).collect()
}

fn invalid_module(error: wasmtime::Error) -> Error {
    Error::Module(message(&error))
}

/// The engine for every [`Function::Module`].
pub(crate) struct WasmEngine {
    /// The most bytes of linear memory.
    pub(crate) max_memory: usize,
}

impl WasmEngine {
    /// Converts the error of a module's code, or of an import that it has called.
    fn runtime_error(&self, error: wasmtime::Error) -> Error {
        match error.downcast::<Error>() {
            Ok(error) => error,
            Err(error) if error.is::<Trap>() => Error::Trap(message(&error)),
            // Nothing else fails once a module has been linked.
            Err(error) => Error::Limit(format!(
                "{} MiB of memory: {}",
                self.max_memory >> 20,
                message(&error)
            )),
        }
    }
}

impl Engine for WasmEngine {
    fn accepts(&self, call: &Call) -> bool {
        matches!(call.function, Function::Module(_))
    }

    fn run(&self, call: &Call, data: Box<dyn Data>) -> Result<Output, Error> {
        let Function::Module(bytes) = &call.function else {
            unreachable!("it accepts only modules")
        };
        let mut config = Config::new();
        // Copy-on-write memory needs files, and pays only for a module that is run twice.
        config.memory_init_cow(false).wasm_multi_memory(false).wasm_memory64(false);
        config.wasm_backtrace(false).wasm_backtrace_details(WasmBacktraceDetails::Disable);
        let engine =
            wasmtime::Engine::new(&config).map_err(|error| Error::Other(message(&error)))?;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let module = Module::new(&engine, bytes).map_err(invalid_module)?;
        let mut linker = Linker::new(&engine);
        define_imports(&mut linker).expect("the imports have distinct names");
        let linked = linker.instantiate_pre(&module).map_err(invalid_module)?;

        let limits = StoreLimitsBuilder::new()
            .memory_size(self.max_memory)
            .table_elements(MAX_TABLE_ELEMENTS)
            .trap_on_grow_failure(true)
            .build();
        let (size, argument) = (call.range.len(), call.argument.clone());
        let mut store =
            Store::new(&engine, Host { data, size, argument, output: Vec::new(), limits });
        store.limiter(|host| &mut host.limits);
        let instance = linked.instantiate(&mut store).map_err(|error| self.runtime_error(error))?;
        let run = instance.get_typed_func::<(), u64>(&mut store, "run").map_err(|_| {
            Error::Module("it must export `run`, which takes nothing and returns an i64".into())
        })?;
        let value = run.call(&mut store, ()).map_err(|error| self.runtime_error(error))?;
        Ok(Output { value, bytes: store.into_data().output })
    }
}
