//! The codes of a guest's commands, and of their statuses. `guest/brickvm-shared.c` has them too, and
//! guests keep running through an upgrade, so none may change.

use devices::{ChannelReply, ChannelRequest};
use remote_mem::compute::{Call, Function};
use remote_mem::{LockMode, SharedCommand, SharedOutcome};

const SYNC: u8 = 1;
const LOCK_SHARED: u8 = 2;
const LOCK_EXCLUSIVE: u8 = 3;
const UNLOCK: u8 = 4;
const RING: u8 = 5;
const WAIT: u8 = 6;
const CANCEL: u8 = 7;
const ABANDON: u8 = 8;
const RUN_BUILTIN: u8 = 9;
const RUN_MODULE: u8 = 10;

// The device itself uses 1, for a command that is still running.
const DONE: u64 = 0;
const OWNER_DIED: u64 = 2;
const CANCELLED: u64 = 3;
const LOST: u64 = 4;
const READ_ONLY: u64 = 5;
const INVALID: u64 = 6;
const FAILED: u64 = 7;

/// Splits the input of a call. It has four 64-bit numbers: the range's offset and length, and the sizes of
/// the function and of the argument. Those two follow, each padded to a multiple of 8 bytes.
fn split_call(input: &[u8]) -> Option<(std::ops::Range<usize>, &[u8], &[u8])> {
    let (header, rest) = input.split_first_chunk::<32>()?;
    let [offset, length, function_size, argument_size]: [usize; 4] = zerocopy::transmute!(*header);
    let (function, rest) = rest.split_at_checked(function_size.checked_next_multiple_of(8)?)?;
    Some((
        offset..offset.checked_add(length)?,
        &function[..function_size],
        rest.get(..argument_size)?,
    ))
}

fn decode_call(input: &[u8], is_module: bool) -> Result<Call, String> {
    let (range, function, argument) =
        split_call(input).ok_or("the call is malformed, or too large")?;
    let function = match is_module {
        true => Function::Module(function.into()),
        false => Function::Builtin(
            String::from_utf8_lossy(function).parse().map_err(|error| format!("{error}"))?,
        ),
    };
    let call = Call { function, range, argument: argument.into() };
    call.validate(usize::MAX).map_err(|error| error.to_string())?;
    Ok(call)
}

/// Returns the command that a guest has written, or why it is none.
pub(crate) fn decode(
    ChannelRequest { code, id, operand, input }: ChannelRequest,
) -> Result<SharedCommand, String> {
    // The session refuses a number as large as this.
    let id = id.try_into().unwrap_or(u16::MAX);
    Ok(match code {
        SYNC => SharedCommand::Sync,
        LOCK_SHARED => SharedCommand::Lock(id, LockMode::Shared),
        LOCK_EXCLUSIVE => SharedCommand::Lock(id, LockMode::Exclusive),
        UNLOCK => SharedCommand::Unlock(id),
        RING => SharedCommand::Ring(id),
        WAIT => SharedCommand::Wait(id, operand),
        CANCEL => SharedCommand::Cancel,
        ABANDON => SharedCommand::Abandon,
        RUN_BUILTIN | RUN_MODULE => {
            SharedCommand::Compute(decode_call(&input, code == RUN_MODULE)?)
        }
        _ => return Err(format!("there is no command {code}")),
    })
}

/// Returns what a guest reads for `outcome`. The output of a failure is its message.
pub(super) fn encode(outcome: SharedOutcome) -> ChannelReply {
    let (status, value, output) = match outcome {
        SharedOutcome::Done(output) => (DONE, output.value, output.bytes),
        SharedOutcome::OwnerDied => (OWNER_DIED, 0, Vec::new()),
        SharedOutcome::Cancelled => (CANCELLED, 0, Vec::new()),
        SharedOutcome::Lost => (LOST, 0, Vec::new()),
        SharedOutcome::ReadOnly => (READ_ONLY, 0, Vec::new()),
        SharedOutcome::Invalid(cause) => (INVALID, 0, cause.into()),
        SharedOutcome::Failed(cause) => (FAILED, 0, cause.into()),
    };
    ChannelReply { status, value, output: output.into() }
}
