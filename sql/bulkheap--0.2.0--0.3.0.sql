\echo Use "ALTER EXTENSION bulkheap UPDATE" to load this file. \quit

CREATE FUNCTION bulkheap.load() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'load_library_wrapper';
CREATE OR REPLACE FUNCTION bulkheap.load_library() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM bulkheap.load();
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
    parsed_rows bigint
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
