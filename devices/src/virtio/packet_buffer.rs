//! Holds a guest's outgoing frames back until a checkpoint of the state that sent them is complete,
//! as Remus does. The network then never sees a state that a take-over would lose.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Kick, NetLink};

/// While this many bytes are held, the guest's further frames stay in its transmit queue.
const MAX_HELD_BYTES: usize = 4 << 20;
/// What a frame counts for besides its bytes, so that small ones are limited too.
const FRAME_OVERHEAD: usize = 64;

/// The way from a [`Net`](crate::Net) device to its link. It passes frames on at once, unless it has
/// been told to hold them.
pub struct PacketBuffer {
    pub(super) link: Arc<NetLink>,
    state: Mutex<State>,
    /// Wakes the device's thread.
    pub(super) kick: Kick,
}

#[derive(Default)]
struct State {
    /// Set while frames are held, and called for each.
    on_held: Option<Box<dyn Fn() + Send>>,
    frames: VecDeque<Vec<u8>>,
    bytes: usize,
    /// The number of frames that have been held and then released.
    released: u64,
}

/// A position in the stream of held frames.
#[derive(Clone, Copy, Debug)]
pub struct PacketMark(u64);

impl PacketBuffer {
    /// Returns a buffer that holds nothing back yet.
    pub fn new(link: Arc<NetLink>) -> io::Result<Self> {
        Ok(Self { link, state: Mutex::default(), kick: Kick::new()? })
    }

    /// Holds all frames from the device's next pause on, and maybe earlier ones. `on_held` is called
    /// for each, and must not block.
    pub fn hold(&self, on_held: impl Fn() + Send + 'static) {
        self.state.lock().on_held = Some(Box::new(on_held));
        self.kick.send();
    }

    /// Sends all held frames, and holds no more.
    pub fn stop_holding(&self) {
        let mut state = self.state.lock();
        state.on_held = None;
        self.send_held(&mut state, PacketMark(u64::MAX));
        self.kick.send();
    }

    /// Returns the position behind the last frame that is held.
    pub fn mark(&self) -> PacketMark {
        let state = self.state.lock();
        PacketMark(state.released + state.frames.len() as u64)
    }

    /// Sends the held frames that are before `mark`.
    pub fn release(&self, mark: PacketMark) {
        let mut state = self.state.lock();
        if state.bytes >= MAX_HELD_BYTES {
            self.kick.send();
        }
        self.send_held(&mut state, mark);
    }

    fn send_held(&self, state: &mut State, PacketMark(end): PacketMark) {
        while state.released < end
            && let Some(frame) = state.frames.pop_front()
        {
            state.released += 1;
            state.bytes -= frame.len() + FRAME_OVERHEAD;
            self.link.send(&frame);
        }
    }

    /// Returns the number of frames that are held.
    pub fn held(&self) -> usize {
        self.state.lock().frames.len()
    }

    /// Returns copies of the oldest held frames, of up to `max_bytes` in all.
    pub fn oldest_frames(&self, mut max_bytes: usize) -> Vec<Vec<u8>> {
        let mut fits = |frame: &&Vec<u8>| {
            max_bytes
                .checked_sub(frame.len() + FRAME_OVERHEAD)
                .map(|rest| max_bytes = rest)
                .is_some()
        };
        self.state.lock().frames.iter().take_while(&mut fits).cloned().collect()
    }

    pub(super) fn is_holding(&self) -> bool {
        self.state.lock().on_held.is_some()
    }

    pub(super) fn is_full(&self) -> bool {
        self.state.lock().bytes >= MAX_HELD_BYTES
    }

    /// Sends or holds one frame.
    pub fn send(&self, frame: &[u8]) {
        let state = &mut *self.state.lock();
        let Some(on_held) = &state.on_held else { return self.link.send(frame) };
        state.bytes += frame.len() + FRAME_OVERHEAD;
        state.frames.push_back(frame.to_vec());
        on_held();
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn only_the_frames_before_a_mark_are_released_and_all_keep_their_order() {
        let (tap, wire) = UnixDatagram::pair().unwrap();
        wire.set_nonblocking(true).unwrap();
        let buffer = PacketBuffer::new(NetLink::fake(vec![tap]).into()).unwrap();
        let on_wire = || {
            let mut frame = [0];
            Vec::from_iter(std::iter::from_fn(|| wire.recv(&mut frame).ok().map(|_| frame[0])))
        };
        buffer.send(&[1]);
        buffer.hold(|| {});
        buffer.send(&[2]);
        let mark = buffer.mark();
        buffer.send(&[3]);
        assert_eq!(on_wire(), [1]);
        assert_eq!(buffer.oldest_frames(2 * FRAME_OVERHEAD + 1), [[2]]);
        assert_eq!(buffer.oldest_frames(usize::MAX), [[2], [3]]);
        buffer.release(mark);
        buffer.release(mark);
        assert_eq!((on_wire(), buffer.held()), (vec![2], 1));
        buffer.stop_holding();
        buffer.send(&[4]);
        assert_eq!(on_wire(), [3, 4]);
    }
}
