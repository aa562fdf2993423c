\echo Use "ALTER EXTENSION bulkheap UPDATE" to load this file. \quit

CREATE FUNCTION bulkheap.load() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'load_library_wrapper';
CREATE OR REPLACE FUNCTION bulkheap.load_library() RETURNS event_trigger LANGUAGE plpgsql AS $$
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

-- The views are replaced in place, since users' views may depend on them.
ALTER FUNCTION bulkheap.get_last_load() RENAME TO get_old_last_load;
CREATE FUNCTION bulkheap.get_last_load() RETURNS TABLE (
    schema_name text, table_name text, command text, writer text, rows bigint, pages bigint,
    flushes bigint, workers integer, deferred_indexes integer, peak_memory bigint, reason text,
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint, cascaded_rows bigint, built_indexes integer
) PARALLEL RESTRICTED ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'get_last_load_wrapper';
CREATE OR REPLACE VIEW bulkheap.last_load AS SELECT * FROM bulkheap.get_last_load();
DROP FUNCTION bulkheap.get_old_last_load(), bulkheap.get_last_load_details();

ALTER FUNCTION bulkheap.get_stats() RENAME TO get_old_stats;
CREATE FUNCTION bulkheap.get_stats() RETURNS TABLE (
    usesysid oid, reason text, loads bigint, rows bigint, datid oid, stats_reset timestamptz
) PARALLEL RESTRICTED ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'totals_wrapper';
CREATE OR REPLACE VIEW bulkheap.stats AS
    SELECT r.rolname AS usename, s.reason, s.loads, s.rows, d.datname, s.stats_reset
    FROM bulkheap.get_stats() AS s
    LEFT JOIN pg_catalog.pg_database AS d ON d.oid = s.datid
    LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = s.usesysid;
DROP FUNCTION bulkheap.get_old_stats();

ALTER FUNCTION bulkheap.get_progress() RENAME TO get_old_progress;
CREATE FUNCTION bulkheap.get_progress() RETURNS TABLE (
    pid integer, datid oid, usesysid oid, schema_name text, table_name text, command text, phase text,
    started timestamptz, rows bigint, bytes bigint, estimated_rows bigint, workers integer, cascaded_rows bigint
) PARALLEL RESTRICTED ROWS 10 LANGUAGE c AS 'MODULE_PATHNAME', 'progress_wrapper';
CREATE OR REPLACE VIEW bulkheap.progress AS
    SELECT p.pid, d.datname, r.rolname AS usename, p.schema_name, p.table_name, p.command, p.phase,
        p.started, p.rows, p.bytes, p.estimated_rows, p.workers, p.cascaded_rows
    FROM bulkheap.get_progress() AS p
    LEFT JOIN pg_catalog.pg_database AS d ON d.oid = p.datid
    LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = p.usesysid;
DROP FUNCTION bulkheap.get_old_progress();

ALTER FUNCTION bulkheap.get_history() RENAME TO get_old_history;
CREATE FUNCTION bulkheap.get_history() RETURNS TABLE (
    id bigint, pid integer, datid oid, usesysid oid, query_id bigint, started timestamptz,
    duration interval, wal_bytes bigint, outcome text,
    schema_name text, table_name text, command text, writer text, rows bigint, pages bigint,
    flushes bigint, workers integer, deferred_indexes integer, peak_memory bigint, reason text,
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint, cascaded_rows bigint, built_indexes integer
) PARALLEL RESTRICTED ROWS 1000 LANGUAGE c AS 'MODULE_PATHNAME', 'history_wrapper';
CREATE OR REPLACE VIEW bulkheap.history AS
    SELECT h.id, h.pid, d.datname, r.rolname AS usename, h.query_id, h.started, h.duration, h.wal_bytes,
        h.outcome, h.schema_name, h.table_name, h.command, h.writer, h.rows, h.pages, h.flushes,
        h.workers, h.deferred_indexes, h.peak_memory, h.reason, h.batched_indexes, h.index_reason,
        h.batched_foreign_keys, h.foreign_key_reason, h.parsed_rows, h.cascaded_rows, h.built_indexes
    FROM bulkheap.get_history() AS h
    LEFT JOIN pg_catalog.pg_database AS d ON d.oid = h.datid
    LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = h.usesysid;
DROP FUNCTION bulkheap.get_old_history();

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
