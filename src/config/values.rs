//! The kinds of value that settings hold besides plain ones.

use std::{
    fmt,
    marker::PhantomData,
    net::{SocketAddr, ToSocketAddrs},
    ops::Deref,
};

use secrecy::{ExposeSecret, SecretString};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeOwned, IntoDeserializer, value::SeqAccessDeserializer},
};

const HIDDEN: &str = "<hidden>";

/// For `#[serde(with)]`, on a duration or an optional one.
pub mod duration {
    use std::time::Duration;

    pub use humantime_serde::serialize;
    use serde::{Deserialize, Deserializer, de::Error};

    const EXAMPLE: &str = "a duration with its unit, such as \"500ms\", \"30s\" or \"5m\"";

    pub fn parse(text: &str) -> Result<Duration, String> {
        // The library reads a capital M as months.
        if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
            return Err("M is ambiguous; write m for minutes, or months".into());
        }
        humantime::parse_duration(text).map_err(|_| format!("expected {EXAMPLE}"))
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: From<Duration> + Default>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        match Option::<String>::deserialize(deserializer) {
            Ok(Some(text)) => parse(&text).map(T::from).map_err(Error::custom),
            Ok(None) => Ok(T::default()),
            Err(_) => Err(Error::custom(format!("expected {EXAMPLE}, in quotes"))),
        }
    }
}

/// For a choice of words, so that `"INFO"` and `"Quorum"` work too.
pub fn any_case<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<T, D::Error> {
    let word = toml::Value::String(String::deserialize(deserializer)?.to_lowercase());
    word.try_into().map_err(|error: toml::de::Error| de::Error::custom(error.message()))
}

/// `HOST:PORT`. Of a name's addresses it takes IPv4 first, which is what most clients try.
pub fn listen_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let addresses =
        String::deserialize(deserializer).ok().and_then(|text| text.to_socket_addrs().ok());
    addresses.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6)).ok_or_else(|| {
        de::Error::custom("expected a known host and a port, such as \"0.0.0.0:50051\"")
    })
}

/// A list, or a lone string in place of a list of one.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for OneOrMany<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of strings, each in quotes")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                // A glob or an IPv6 address may be in brackets, but has no comma or quote there.
                if text.starts_with('[') && text.contains([',', '"', '\'']) && !text.contains('{') {
                    return Err(E::custom("looks like a list; write it as [\"a\", \"b\"]"));
                }
                Ok(vec![T::deserialize(text.into_deserializer())?])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        deserializer.deserialize_any(OneOrMany(PhantomData)).map(Self)
    }
}

/// A number of bytes, written as `1048576` or `"1MiB"`.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "toml::Value", into = "String")]
pub struct ByteSize(pub usize);

impl TryFrom<toml::Value> for ByteSize {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let bytes = match value {
            toml::Value::Integer(bytes) => bytes.try_into().ok(),
            // A fraction needs a unit.
            toml::Value::String(text) if !text.contains('.') || text.parse::<f64>().is_err() => {
                text.parse().ok().and_then(|size: bytesize::ByteSize| size.0.try_into().ok())
            }
            _ => None,
        };
        bytes.map(Self).ok_or("expected a whole number of bytes, or a size such as \"16MiB\"")
    }
}

/// Exact, where the library would round, so that what `config check` shows can be read again.
impl From<ByteSize> for String {
    fn from(ByteSize(bytes): ByteSize) -> Self {
        let power = (bytes.trailing_zeros() as usize / 10).min(3);
        format!("{}{}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power])
    }
}

/// Text that is never printed, and is wiped when it is dropped.
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Secret(SecretString);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into().into())
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(HIDDEN)
    }
}

/// A URL that may hold a password.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct SecretUrl(pub Secret);

impl Serialize for SecretUrl {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let url = self.0.expose();
        let login =
            url.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?)));
        match login
            .and_then(|(scheme, (login, place))| Some((scheme, login.split_once(':')?.0, place)))
        {
            Some((scheme, user, place)) => {
                serializer.collect_str(&format_args!("{scheme}://{user}:{HIDDEN}@{place}"))
            }
            None => serializer.serialize_str(url),
        }
    }
}
