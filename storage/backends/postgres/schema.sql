-- Version 1 of the schema. It runs as one transaction, with the search path set to the schema.
--
-- All that a system does is one call of a function. So no lock is held across a round trip, and
-- plans are cached although nothing is prepared. Every function is safe to call again when its
-- answer was lost, and does no harm if a call that was given up for lost arrives late.
-- `schema.py` puts the functions' settings in place of each SETTINGS.

-- One row. The epoch is a key, so that a commit's FOR KEY SHARE keeps out a takeover but not a
-- renewal of the lease.
CREATE TABLE store (
    id text NOT NULL DEFAULT gen_random_uuid(),
    version bigint NOT NULL,
    format bigint NOT NULL DEFAULT 1,
    is_whole boolean NOT NULL DEFAULT true,  -- false while a store is being copied here
    epoch bigint NOT NULL UNIQUE DEFAULT 0,
    holder text,
    expires_at timestamptz NOT NULL DEFAULT '-infinity',
    draft_step bigint NOT NULL DEFAULT 0
);
INSERT INTO store (version) VALUES (1);

-- A commit is one row. The last that was folded into `records` stays, with no body.
CREATE TABLE batches (number bigint PRIMARY KEY, body bytea);
INSERT INTO batches VALUES (0, NULL);

CREATE TABLE records (key bytea PRIMARY KEY, value bytea NOT NULL)
    WITH (autovacuum_vacuum_scale_factor = 0.05);
CREATE TABLE draft (key bytea PRIMARY KEY, value bytea NOT NULL)  -- the next `records`
    WITH (autovacuum_vacuum_scale_factor = 0.05);

-- Starts and inputs that were committed with users' own transactions.
CREATE TABLE inbox (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body bytea NOT NULL);
-- Refusals are stored by id, and go along when a store is copied into a new schema.
SELECT setval('inbox_id_seq', (extract(epoch FROM clock_timestamp()) * 1e6)::bigint);

-- A crash of the server empties these two together. A replica then finds that it has joined anew,
-- and so knows that messages may be lost.
CREATE UNLOGGED TABLE replicas (
    name text PRIMARY KEY,
    joined_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    listens boolean NOT NULL,
    manifest bytea  -- what code it has; null for one that runs no steps
);
CREATE UNLOGGED TABLE messages (
    recipient text,
    id bigint GENERATED ALWAYS AS IDENTITY,
    body bytea NOT NULL,
    PRIMARY KEY (recipient, id)
);

-- Statistics would keep samples of values after those are erased. What is short-lived is not worth
-- compressing.
ALTER TABLE records ALTER value SET STATISTICS 0;
ALTER TABLE draft ALTER value SET STATISTICS 0;
ALTER TABLE inbox ALTER body SET STATISTICS 0;
ALTER TABLE batches ALTER body SET STATISTICS 0, ALTER body SET STORAGE EXTERNAL;
ALTER TABLE messages ALTER body SET STATISTICS 0, ALTER body SET STORAGE EXTERNAL;


-- Ownership

CREATE FUNCTION sync_this_commit() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF pg_catalog.current_setting('synchronous_commit') NOT IN ('on', 'remote_apply') THEN
        PERFORM pg_catalog.set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

-- Raises unless `mine` is the epoch, which then cannot change before this transaction ends.
CREATE FUNCTION fence(mine bigint) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM sync_this_commit() FROM store WHERE epoch = mine FOR KEY SHARE;
    IF FOUND THEN
        RETURN;
    ELSIF EXISTS (SELECT FROM store WHERE epoch > mine) THEN
        RAISE 'another system has taken the store over' USING ERRCODE = 'PD001';
    END IF;
    RAISE 'the last takeover is missing' USING ERRCODE = 'PD002';
END $$;

-- An epoch is at least the time in microseconds, so it does not repeat even after a restore.
CREATE FUNCTION next_epoch(epoch bigint) RETURNS bigint LANGUAGE sql AS $$
    SELECT greatest(epoch + 1, (extract(epoch FROM clock_timestamp()) * 1e6)::bigint)
$$;

CREATE FUNCTION channel_of(replica text) RETURNS text LANGUAGE sql AS $$
    SELECT left(encode(sha256(convert_to(replica, 'utf8')), 'hex'), 32)
$$;

CREATE FUNCTION claim(me text, lease float8) RETURNS SETOF bigint LANGUAGE plpgsql SETTINGS AS $$
BEGIN
    PERFORM sync_this_commit();
    RETURN QUERY UPDATE store SET
        epoch = next_epoch(epoch), holder = me, draft_step = 0,
        expires_at = clock_timestamp() + make_interval(secs => lease)
    WHERE is_whole AND (expires_at < clock_timestamp() OR holder = me)
    RETURNING epoch;
END $$;

-- Renews the caller's place among the replicas and, if `mine` is the epoch, its lease as owner.
CREATE FUNCTION heartbeat(me text, lease float8, mine bigint, listening boolean, code bytea)
RETURNS TABLE (is_renewed boolean, last_batch bigint) LANGUAGE plpgsql SETTINGS AS $$
DECLARE
    until timestamptz := clock_timestamp() + make_interval(secs => lease);
BEGIN
    INSERT INTO replicas VALUES (me, clock_timestamp(), until, listening, code)
    ON CONFLICT (name) DO UPDATE SET
        expires_at = until, listens = listening, manifest = coalesce(code, replicas.manifest);
    UPDATE store SET expires_at = until WHERE epoch = mine AND holder = me;
    is_renewed := FOUND;
    IF is_renewed THEN
        DELETE FROM replicas WHERE name = ANY (ARRAY(
            SELECT name FROM replicas WHERE expires_at < clock_timestamp() - interval '10 s'
            FOR UPDATE SKIP LOCKED));
        DELETE FROM messages WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM messages WHERE recipient NOT IN (SELECT name FROM replicas)
            FOR UPDATE SKIP LOCKED));
    END IF;
    SELECT max(number) INTO last_batch FROM batches;
    RETURN NEXT;
END $$;

CREATE FUNCTION live_replicas(with_manifests boolean)
RETURNS TABLE (name text, joined_at float8, runs_steps boolean, manifest bytea)
LANGUAGE plpgsql STABLE SETTINGS AS $$ BEGIN
    RETURN QUERY SELECT
        r.name, extract(epoch FROM r.joined_at)::float8, r.manifest IS NOT NULL,
        CASE WHEN with_manifests THEN r.manifest END
    FROM replicas r WHERE r.expires_at >= clock_timestamp() ORDER BY r.joined_at;
END $$;

-- Gives up the lease, if the caller has it, and with `for_good` its place among the replicas too.
CREATE FUNCTION release(me text, for_good boolean) RETURNS void LANGUAGE plpgsql SETTINGS AS $$
BEGIN
    IF for_good THEN
        DELETE FROM replicas WHERE name = me;
        DELETE FROM messages WHERE recipient = me;
    END IF;
    UPDATE store SET holder = NULL, expires_at = '-infinity' WHERE holder = me;
    IF FOUND THEN
        PERFORM pg_notify(channel_of(name), '') FROM replicas WHERE listens;
    END IF;
END $$;


-- Records

CREATE FUNCTION commit_batch(mine bigint, next bigint, batch bytea)
RETURNS void LANGUAGE plpgsql SETTINGS AS $$ BEGIN
    PERFORM fence(mine);
    IF NOT EXISTS (SELECT FROM batches WHERE number = next - 1) THEN
        RAISE 'commit % is missing', next - 1 USING ERRCODE = 'PD002';
    END IF;
    INSERT INTO batches VALUES (next, batch) ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION raise_format(mine bigint, to_format bigint)
RETURNS void LANGUAGE plpgsql SETTINGS AS $$ BEGIN
    PERFORM fence(mine);
    UPDATE store SET format = greatest(format, to_format);
END $$;

-- Replaces the batches after `folded`, up to `upto`, by their net effect on the records.
CREATE FUNCTION fold(
    mine bigint, folded bigint, upto bigint, keys bytea[], contents bytea[], deleted bytea[]
) RETURNS void LANGUAGE plpgsql SETTINGS AS $$ BEGIN
    PERFORM fence(mine);
    DELETE FROM batches WHERE number = folded AND body IS NULL;
    IF NOT FOUND AND EXISTS (SELECT FROM batches WHERE number >= upto AND body IS NULL) THEN
        RETURN;
    ELSIF NOT FOUND OR NOT EXISTS (SELECT FROM batches WHERE number = upto) THEN
        RAISE 'a commit up to % is missing', upto USING ERRCODE = 'PD002';
    END IF;
    DELETE FROM batches WHERE number > folded AND number < upto;
    UPDATE batches SET body = NULL WHERE number = upto;
    DELETE FROM records WHERE key = ANY (deleted);
    INSERT INTO records SELECT * FROM unnest(keys, contents)
    ON CONFLICT (key) DO UPDATE SET value = excluded.value;
END $$;

CREATE FUNCTION read_batches()
RETURNS TABLE (format bigint, number bigint, body bytea) LANGUAGE plpgsql STABLE SETTINGS AS $$
BEGIN
    RETURN QUERY SELECT s.format, b.number, b.body FROM store s, batches b ORDER BY b.number;
END $$;

CREATE FUNCTION read_values(keys bytea[])
RETURNS SETOF records LANGUAGE plpgsql STABLE SETTINGS AS $$ BEGIN
    RETURN QUERY SELECT * FROM records WHERE key = ANY (keys);
END $$;

-- Up to `below` records before `middle` and `above` from it on, between `low` and `high`.
-- Of a value that is longer than `longest`, only the size is given.
CREATE FUNCTION read_page(
    low bytea, middle bytea, high bytea, below bigint, above bigint, longest bigint
) RETURNS TABLE (key bytea, value bytea, size integer) LANGUAGE plpgsql STABLE SETTINGS AS $$ BEGIN
    RETURN QUERY SELECT r.key, CASE WHEN length(r.value) <= longest THEN r.value END, length(r.value)
    FROM (
        (SELECT * FROM records a WHERE a.key >= low AND a.key < middle ORDER BY 1 DESC LIMIT below)
        UNION ALL
        (SELECT * FROM records b WHERE b.key >= middle AND b.key < high ORDER BY 1 LIMIT above)
    ) r;
END $$;


-- Copies: compaction, and a backup from another store. Their steps are numbered.

CREATE FUNCTION claim_for_copy() RETURNS SETOF bigint LANGUAGE plpgsql SETTINGS AS $$ BEGIN
    RETURN QUERY UPDATE store SET epoch = next_epoch(epoch), is_whole = false, draft_step = 0
    WHERE NOT is_whole OR (epoch = 0 AND NOT EXISTS (SELECT FROM replicas))
    RETURNING epoch;
END $$;

CREATE FUNCTION is_new_step(mine bigint, step bigint) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    PERFORM fence(mine);
    RETURN EXISTS (SELECT FROM store WHERE draft_step < step);
END $$;

CREATE FUNCTION clear_draft(mine bigint, step bigint)
RETURNS void LANGUAGE plpgsql SETTINGS SET lock_timeout = '2s' AS $$ BEGIN
    IF pg_relation_size('draft') > 0 THEN
        LOCK draft;
        IF is_new_step(mine, step) THEN
            TRUNCATE draft;
            UPDATE store SET draft_step = step;
        END IF;
    END IF;
END $$;

CREATE FUNCTION write_draft(
    mine bigint, step bigint, keys bytea[], contents bytea[], deleted bytea[]
) RETURNS void LANGUAGE plpgsql SETTINGS AS $$ BEGIN
    LOCK draft IN SHARE ROW EXCLUSIVE MODE;
    IF is_new_step(mine, step) THEN
        DELETE FROM draft WHERE key = ANY (deleted);
        INSERT INTO draft SELECT * FROM unnest(keys, contents)
        ON CONFLICT (key) DO UPDATE SET value = excluded.value;
        UPDATE store SET draft_step = step;
    END IF;
END $$;

-- Every table that has held values gets a new file, since VACUUM leaves deleted bytes in place.
-- An ALTER with a USING rewrites a table, and copies only its live rows.
-- The first wait is long enough to make autovacuum give way. The second holds up heartbeats, so it
-- is short, and it takes its locks in their order.
CREATE FUNCTION install_draft(mine bigint, step bigint, last_batch bigint, to_format bigint)
RETURNS void LANGUAGE plpgsql SETTINGS SET lock_timeout = '2s' AS $$ BEGIN
    LOCK draft, records;
    IF is_new_step(mine, step) THEN
        PERFORM set_config('lock_timeout', '40ms', true);
        UPDATE store SET draft_step = step, is_whole = true, format = greatest(format, to_format);
        LOCK messages, inbox, batches;
        ALTER TABLE inbox ALTER body TYPE bytea USING body || '';
        ALTER TABLE messages ALTER body TYPE bytea USING body || '';
        ALTER TABLE messages ALTER body SET STORAGE EXTERNAL;
        TRUNCATE records, batches;
        INSERT INTO batches VALUES (last_batch, NULL);
        ALTER TABLE records RENAME TO emptied;
        ALTER TABLE draft RENAME TO records;
        ALTER TABLE emptied RENAME TO draft;
    END IF;
END $$;


-- Messages

-- Deletes the messages that the caller has read, sends its own, and gives it:
--   'o'  the epoch and its holder, if the lease is held; 'x' if it has run out; 'r' if released
--   'm'  its unread messages
--   'i'  the oldest rows of the inbox, up to `inbox_rows`; and 'n', the id of the newest
CREATE FUNCTION exchange(
    me text, seen bigint[], recipients bytea[], bodies bytea[], inbox_rows bigint
) RETURNS TABLE (kind text, number bigint, content bytea) LANGUAGE plpgsql SETTINGS AS $$ BEGIN
    IF cardinality(seen) > 0 THEN
        DELETE FROM messages WHERE recipient = me AND id = ANY (seen);
    END IF;
    IF cardinality(recipients) > 0 THEN
        INSERT INTO messages (recipient, body)
        SELECT convert_from(r, 'utf8'), b FROM unnest(recipients, bodies) AS sent (r, b);
        PERFORM pg_notify(channel_of(name), '') FROM replicas
        WHERE listens AND convert_to(name, 'utf8') = ANY (recipients);
    END IF;
    RETURN QUERY SELECT
        CASE WHEN holder IS NULL THEN 'r' WHEN expires_at < clock_timestamp() THEN 'x' ELSE 'o' END,
        epoch, convert_to(holder, 'utf8')
    FROM store;
    RETURN QUERY SELECT 'm', id, body FROM messages WHERE recipient = me ORDER BY id LIMIT 16;
    IF inbox_rows > 0 THEN
        RETURN QUERY SELECT 'i', id, body FROM (
            SELECT id, body, sum(length(body)) OVER (ORDER BY id) - length(body) AS before
            FROM (SELECT * FROM inbox ORDER BY id LIMIT inbox_rows) oldest
        ) sized WHERE before < 8000000 ORDER BY id;
        IF FOUND THEN
            RETURN QUERY SELECT 'n', max(id), NULL::bytea FROM inbox;
        END IF;
    END IF;
END $$;

-- Sequence numbers do not commit in order, so the inbox is consumed by deleting from it.
CREATE FUNCTION consume_inbox(mine bigint, ids bigint[])
RETURNS void LANGUAGE plpgsql SETTINGS AS $$ BEGIN
    PERFORM fence(mine);
    DELETE FROM inbox WHERE id = ANY (ids);
END $$;
