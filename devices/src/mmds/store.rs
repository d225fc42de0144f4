//! The metadata service's document, and its session tokens.

use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use parking_lot::Mutex;
use ring::hmac;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Device, DeviceState, StateError};

const STATE_VERSION: u32 = 1;

/// The metadata of one VM, which all of its NICs serve.
#[derive(Default)]
pub struct MmdsStore {
    /// The document, which is `null` until it is set.
    pub document: Mutex<Value>,
    /// The key with which tokens are signed, once there has been one.
    key: Mutex<Option<[u8; 32]>>,
}

#[derive(Serialize, Deserialize)]
struct SavedState {
    /// The document as text, because it may nest more deeply than saved state may.
    document: String,
    key: Option<[u8; 32]>,
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl MmdsStore {
    fn signing_key(&self) -> hmac::Key {
        let new_key = || {
            let mut key = [0; 32];
            getrandom::fill(&mut key).expect("the kernel has a random source");
            key
        };
        hmac::Key::new(hmac::HMAC_SHA256, self.key.lock().get_or_insert_with(new_key))
    }

    /// Returns a token that is valid for `lifetime`. It is its time of expiry with a signature, so a
    /// guest may ask for any number without using memory here.
    pub(super) fn issue_token(&self, lifetime: Duration) -> String {
        let expiry = (now() + lifetime).as_millis().to_le_bytes();
        let signature = hmac::sign(&self.signing_key(), &expiry);
        BASE64_URL_SAFE_NO_PAD.encode([&expiry, signature.as_ref()].concat())
    }

    pub(super) fn is_valid(&self, token: &str) -> bool {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(token).unwrap_or_default();
        bytes.split_first_chunk().is_some_and(|(expiry, signature)| {
            hmac::verify(&self.signing_key(), expiry, signature).is_ok()
                && now().as_millis() < u128::from_le_bytes(*expiry)
        })
    }
}

impl Device for MmdsStore {
    fn save(&self) -> DeviceState {
        let document = self.document.lock().to_string();
        DeviceState::new(STATE_VERSION, &SavedState { document, key: *self.key.lock() })
    }

    fn restore(&self, state: &DeviceState) -> Result<(), StateError> {
        let SavedState { document, key } = state.decode(STATE_VERSION)?;
        *self.document.lock() = serde_json::from_str(&document).map_err(StateError::invalid)?;
        *self.key.lock() = key;
        Ok(())
    }
}
