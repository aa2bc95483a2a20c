//! Reading the files that settings name.

use std::path::Path;

use super::ConfigError;

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>, ConfigError> {
    std::fs::read(path)
        .map_err(|error| ConfigError::at(format_args!("cannot read {}", path.display()), error))
}

pub(super) fn read_text(path: &Path) -> Result<String, ConfigError> {
    decode_text(path, &read_bytes(path)?)
}

pub(super) fn decode_text(path: &Path, bytes: &[u8]) -> Result<String, ConfigError> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(ConfigError::at(path.display(), "is not UTF-8 text")),
    }
}
