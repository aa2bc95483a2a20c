//! The file's format: redb tables of protobuf values (see `pb/internal.proto`).

use std::{
    fs::DirBuilder,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use bytes::Bytes;
use prost::Message;
use redb::{
    Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction,
};

use super::{Encoded, Route, Usage};
use crate::{
    model::time,
    pb::internal::{Chunk, Parked, Publication},
};

pub(super) type Result<T, E = redb::Error> = std::result::Result<T, E>;

const FILE_NAME: &str = "outbox.redb";
const FORMAT: u64 = 1;
const CACHE_BYTES: usize = 4 << 20;

/// `format`, and `next_id`, from which chunks and parked messages are numbered.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
/// By broker, virtual host (empty for the profile's own, else after a colon) and id.
const CHUNKS: TableDefinition<(&str, &str, u64), &[u8]> = TableDefinition::new("chunks");
/// Apart from their publications, so that a listing reads no body.
const PARKED: TableDefinition<u64, &[u8]> = TableDefinition::new("parked");
const PARKED_PUBLICATIONS: TableDefinition<u64, &[u8]> =
    TableDefinition::new("parked_publications");

pub(super) struct Store {
    path: PathBuf,
    /// `None` while the file cannot be opened again after a failure.
    database: Option<Database>,
}

fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M> {
    M::decode(Bytes::copy_from_slice(bytes))
        .map_err(|error| redb::Error::Corrupted(error.to_string()))
}

fn vhost_key(route: &Route) -> String {
    route.vhost.as_ref().map(|vhost| format!(":{vhost}")).unwrap_or_default()
}

impl Store {
    pub fn open(folder: &Path) -> Result<(Self, Usage), String> {
        let path = folder.join(FILE_NAME);
        let failed = |cause: &dyn std::fmt::Display| {
            format!("cannot open the outbox {}: {cause}", path.display())
        };
        // Made here, because messages are nobody else's to read.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)
            .map_err(|error| failed(&error))?;
        std::fs::File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(&path)
            .map_err(|error| failed(&error))?;
        std::fs::File::open(folder)
            .and_then(|folder| folder.sync_all())
            .map_err(|error| failed(&error))?;

        let database = open_database(&path).map_err(|error| match error {
            DatabaseError::DatabaseAlreadyOpen => {
                failed(&"another gateway is using it; each needs its own data_dir")
            }
            other => failed(&other),
        })?;
        let store = Self { path: path.clone(), database: Some(database) };
        match store.format().map_err(|error| failed(&error))? {
            FORMAT => store.usage().map(|usage| (store, usage)).map_err(|error| failed(&error)),
            other => Err(failed(&format_args!(
                "it has format {other}, and this release reads format {FORMAT}"
            ))),
        }
    }

    /// redb refuses everything after an I/O error, until it is opened again.
    pub fn reopen(&mut self) -> Result<Usage> {
        self.database = None;
        self.database = Some(open_database(&self.path)?);
        self.usage()
    }

    fn database(&self) -> Result<&Database> {
        self.database.as_ref().ok_or(redb::Error::PreviousIo)
    }

    /// Gives a new file its format and tables.
    fn format(&self) -> Result<u64> {
        let transaction = self.database()?.begin_write()?;
        let found = transaction.open_table(META)?.get("format")?.map(|format| format.value());
        if found.is_none() {
            transaction.open_table(META)?.insert("format", FORMAT)?;
            transaction.open_table(CHUNKS)?;
            transaction.open_table(PARKED)?;
            transaction.open_table(PARKED_PUBLICATIONS)?;
            transaction.commit()?;
        }
        Ok(found.unwrap_or(FORMAT))
    }

    fn usage(&self) -> Result<Usage> {
        let (transaction, mut usage) = (self.database()?.begin_read()?, Usage::default());
        for row in transaction.open_table(CHUNKS)?.iter()? {
            let (key, chunk) = row?;
            let ((broker, vhost, _), chunk) = (key.value(), decode::<Chunk>(chunk.value())?);
            let route =
                Route { broker: broker.into(), vhost: vhost.strip_prefix(':').map(String::from) };
            *usage.waiting.entry(route).or_default() += chunk.publications.len();
            chunk
                .bytes_by_owner
                .iter()
                .for_each(|(owner, bytes)| usage.add(owner, *bytes as usize));
        }
        for row in transaction.open_table(PARKED_PUBLICATIONS)?.iter()? {
            let (_, publication) = row?;
            usage.parked += 1;
            usage
                .add(&decode::<Publication>(publication.value())?.owner, publication.value().len());
        }
        Ok(usage)
    }

    pub fn chunk_after(&self, route: &Route, id: u64) -> Result<Option<(u64, Chunk)>> {
        let (chunks, vhost) =
            (self.database()?.begin_read()?.open_table(CHUNKS)?, vhost_key(route));
        let key = |id| (route.broker.as_str(), vhost.as_str(), id);
        let first = chunks.range(key(id + 1)..=key(u64::MAX))?.next().transpose()?;
        first.map(|(key, chunk)| Ok((key.value().2, decode(chunk.value())?))).transpose()
    }

    pub fn parked_after(
        &self,
        id: u64,
        owner: Option<&str>,
        count: usize,
    ) -> Result<Vec<(u64, Parked)>> {
        let (table, mut page) = (self.database()?.begin_read()?.open_table(PARKED)?, Vec::new());
        let mut rows = table.range(id.saturating_add(1)..)?;
        while page.len() < count
            && let Some((id, parked)) = rows.next().transpose()?
        {
            let parked: Parked = decode(parked.value())?;
            if owner.is_none_or(|owner| owner == parked.owner) {
                page.push((id.value(), parked));
            }
        }
        Ok(page)
    }

    pub fn parked(&self, id: u64) -> Result<Option<(Parked, Publication)>> {
        let transaction = self.database()?.begin_read()?;
        let (notes, publications) =
            (transaction.open_table(PARKED)?, transaction.open_table(PARKED_PUBLICATIONS)?);
        let found = notes.get(id)?.zip(publications.get(id)?);
        found
            .map(|(parked, publication)| {
                Ok((decode(parked.value())?, decode(publication.value())?))
            })
            .transpose()
    }

    /// Starts changes that `usage` will follow.
    pub fn begin(&self, usage: Usage) -> Result<Commit> {
        let transaction = self.database()?.begin_write()?;
        let next_id = transaction.open_table(META)?.get("next_id")?.map_or(1, |id| id.value());
        Ok(Commit { transaction, next_id, usage })
    }
}

fn open_database(path: &Path) -> Result<Database, DatabaseError> {
    Database::builder().set_cache_size(CACHE_BYTES).create(path)
}

pub(super) struct Commit {
    transaction: WriteTransaction,
    next_id: u64,
    pub usage: Usage,
}

impl Commit {
    fn take_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id - 1
    }

    /// Their bytes are in `usage` already, as that is how they were found to fit.
    pub fn add_chunk(&mut self, route: &Route, publications: &[Encoded]) -> Result<()> {
        let (id, mut chunk) =
            (self.take_id(), Chunk { stored_at: Some(time::now()), ..Chunk::default() });
        chunk.publications =
            publications.iter().map(|publication| publication.bytes.clone()).collect();
        for run in publications.chunk_by(|a, b| a.owner == b.owner) {
            *chunk.bytes_by_owner.entry(run[0].owner.clone()).or_default() +=
                run.iter().map(|publication| publication.bytes.len() as u64).sum::<u64>();
        }
        self.transaction.open_table(CHUNKS)?.insert(
            (route.broker.as_str(), vhost_key(route).as_str(), id),
            &*chunk.encode_to_vec(),
        )?;
        *self.usage.waiting.entry(route.clone()).or_default() += chunk.publications.len();

        Ok(())
    }

    /// Whether it was still there.
    pub fn remove_chunk(&mut self, route: &Route, id: u64) -> Result<bool> {
        let mut chunks = self.transaction.open_table(CHUNKS)?;
        let Some(removed) =
            chunks.remove((route.broker.as_str(), vhost_key(route).as_str(), id))?
        else {
            return Ok(false);
        };
        let chunk: Chunk = decode(removed.value())?;
        *self.usage.waiting.entry(route.clone()).or_default() -= chunk.publications.len();
        chunk
            .bytes_by_owner
            .iter()
            .for_each(|(owner, bytes)| self.usage.subtract(owner, *bytes as usize));
        Ok(true)
    }

    pub fn park(&mut self, parked: &Parked, publication: &[u8]) -> Result<()> {
        let id = self.take_id();
        self.transaction.open_table(PARKED)?.insert(id, &*parked.encode_to_vec())?;
        self.transaction.open_table(PARKED_PUBLICATIONS)?.insert(id, publication)?;
        self.usage.parked += 1;
        self.usage.add(&parked.owner, publication.len());
        Ok(())
    }

    /// The publication, if it was still there.
    pub fn unpark(&mut self, id: u64) -> Result<Option<Publication>> {
        self.transaction.open_table(PARKED)?.remove(id)?;
        let mut publications = self.transaction.open_table(PARKED_PUBLICATIONS)?;
        let Some(removed) = publications.remove(id)? else { return Ok(None) };
        self.usage.parked -= 1;
        let publication: Publication = decode(removed.value())?;
        self.usage.subtract(&publication.owner, removed.value().len());
        Ok(Some(publication))
    }

    /// Returns once the changes are synced to the disk.
    pub fn finish(self) -> Result<Usage> {
        self.transaction.open_table(META)?.insert("next_id", self.next_id)?;
        self.transaction.commit()?;
        Ok(self.usage)
    }
}
