-- The SQL objects of the current version. A change here needs an upgrade script in sql/.

CREATE SCHEMA bulkheap;
GRANT USAGE ON SCHEMA bulkheap TO PUBLIC;

CREATE FUNCTION bulkheap.handler(internal) RETURNS table_am_handler
    LANGUAGE c AS 'MODULE_PATHNAME', 'handler_wrapper';
CREATE ACCESS METHOD bulkheap TYPE TABLE HANDLER bulkheap.handler;
COMMENT ON ACCESS METHOD bulkheap IS 'heap with batched bulk writes';

-- These commands open their table only once their query runs, too late for the library's hooks.
CREATE FUNCTION bulkheap.load() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'load_library_wrapper';
CREATE FUNCTION bulkheap.load_library() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
    -- An audit log would show the call beside each command.
    IF coalesce(pg_catalog.current_setting('bulkheap.loaded', true), '') OPERATOR(pg_catalog.<>) 'on' THEN
        PERFORM bulkheap.load();
    END IF;
EXCEPTION WHEN OTHERS THEN
    -- A command on a plain heap table needs no library, and any other reports that it is missing.
    RETURN;
END
$$;
CREATE EVENT TRIGGER bulkheap_load_library ON ddl_command_start
    WHEN TAG IN ('CREATE TABLE AS', 'SELECT INTO', 'CREATE MATERIALIZED VIEW', 'REFRESH MATERIALIZED VIEW')
    EXECUTE FUNCTION bulkheap.load_library();
ALTER EVENT TRIGGER bulkheap_load_library ENABLE ALWAYS;

CREATE FUNCTION bulkheap.adopt(regclass) RETURNS integer
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'adopt_wrapper';
COMMENT ON FUNCTION bulkheap.adopt IS 'switch a table from heap to bulkheap without rewriting it';

CREATE FUNCTION bulkheap.release(regclass) RETURNS integer
    STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'release_wrapper';
COMMENT ON FUNCTION bulkheap.release IS 'switch a table from bulkheap to heap without rewriting it';

CREATE FUNCTION bulkheap.get_last_load() RETURNS TABLE (
    schema_name text, table_name text, command text, writer text, rows bigint, pages bigint,
    flushes bigint, workers integer, deferred_indexes integer, peak_memory bigint, reason text,
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint, cascaded_rows bigint, built_indexes integer
) PARALLEL RESTRICTED ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'get_last_load_wrapper';
CREATE VIEW bulkheap.last_load AS SELECT * FROM bulkheap.get_last_load();

CREATE FUNCTION bulkheap.get_on_commit() RETURNS TABLE (tracked bigint, truncated bigint, skipped bigint)
    PARALLEL RESTRICTED ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'on_commit_counts_wrapper';
CREATE VIEW bulkheap.on_commit AS SELECT * FROM bulkheap.get_on_commit();

CREATE FUNCTION bulkheap.get_progress() RETURNS TABLE (
    pid integer, datid oid, usesysid oid, schema_name text, table_name text, command text, phase text,
    started timestamptz, rows bigint, bytes bigint, estimated_rows bigint, workers integer, cascaded_rows bigint
) PARALLEL RESTRICTED ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'progress_wrapper';
CREATE VIEW bulkheap.progress AS
    SELECT p.pid, d.datname, r.rolname AS usename, p.schema_name, p.table_name, p.command, p.phase,
        p.started, p.rows, p.bytes, p.estimated_rows, p.workers, p.cascaded_rows
    FROM bulkheap.get_progress() AS p
    LEFT JOIN pg_catalog.pg_database AS d ON d.oid = p.datid
    LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = p.usesysid;

CREATE FUNCTION bulkheap.get_stats() RETURNS TABLE (
    usesysid oid, reason text, loads bigint, rows bigint, datid oid, stats_reset timestamptz
) PARALLEL RESTRICTED ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'totals_wrapper';
CREATE VIEW bulkheap.stats AS
    SELECT r.rolname AS usename, s.reason, s.loads, s.rows, d.datname, s.stats_reset
    FROM bulkheap.get_stats() AS s
    LEFT JOIN pg_catalog.pg_database AS d ON d.oid = s.datid
    LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = s.usesysid;

CREATE FUNCTION bulkheap.get_status() RETURNS TABLE (
    loaded_by text, covered_tables text, library_version text, advice text
) PARALLEL RESTRICTED ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'get_status_wrapper';
CREATE VIEW bulkheap.status AS
    SELECT s.loaded_by, s.covered_tables, s.library_version, e.extversion AS sql_version,
        e.extversion = s.library_version AS sql_is_current,
        CASE WHEN e.extversion = s.library_version THEN s.advice
            WHEN e.extversion = a.default_version THEN 'Restart the server, so that it loads the installed library.'
            ELSE 'Run ALTER EXTENSION bulkheap UPDATE.' END AS advice
    FROM bulkheap.get_status() AS s, pg_catalog.pg_extension AS e
    LEFT JOIN pg_catalog.pg_available_extensions() AS a ON a.name = e.extname
    WHERE e.extname = 'bulkheap';
GRANT SELECT ON bulkheap.status TO PUBLIC;

CREATE FUNCTION bulkheap.reset_stats() RETURNS void
    LANGUAGE c AS 'MODULE_PATHNAME', 'reset_stats_wrapper';
REVOKE EXECUTE ON FUNCTION bulkheap.reset_stats() FROM PUBLIC;

GRANT SELECT ON bulkheap.last_load, bulkheap.on_commit, bulkheap.progress, bulkheap.stats TO PUBLIC;

CREATE FUNCTION bulkheap.get_history() RETURNS TABLE (
    id bigint, pid integer, datid oid, usesysid oid, query_id bigint, started timestamptz,
    duration interval, wal_bytes bigint, outcome text,
    schema_name text, table_name text, command text, writer text, rows bigint, pages bigint,
    flushes bigint, workers integer, deferred_indexes integer, peak_memory bigint, reason text,
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint, cascaded_rows bigint, built_indexes integer
) PARALLEL RESTRICTED ROWS 1000 LANGUAGE c AS 'MODULE_PATHNAME', 'history_wrapper';
CREATE VIEW bulkheap.history AS
    SELECT h.id, h.pid, d.datname, r.rolname AS usename, h.query_id, h.started, h.duration, h.wal_bytes,
        h.outcome, h.schema_name, h.table_name, h.command, h.writer, h.rows, h.pages, h.flushes,
        h.workers, h.deferred_indexes, h.peak_memory, h.reason, h.batched_indexes, h.index_reason,
        h.batched_foreign_keys, h.foreign_key_reason, h.parsed_rows, h.cascaded_rows, h.built_indexes
    FROM bulkheap.get_history() AS h
    LEFT JOIN pg_catalog.pg_database AS d ON d.oid = h.datid
    LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = h.usesysid;
GRANT SELECT ON bulkheap.history TO PUBLIC;

CREATE FUNCTION bulkheap.verify(regclass)
    RETURNS TABLE (relation regclass, blkno bigint, offnum integer, attnum integer, msg text)
    STRICT ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'verify_wrapper';
COMMENT ON FUNCTION bulkheap.verify IS 'check a table and its B-trees through amcheck';
