\echo Use "ALTER EXTENSION bulkheap UPDATE" to load this file. \quit

CREATE FUNCTION bulkheap.get_last_load_details() RETURNS TABLE (
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint
) PARALLEL RESTRICTED ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'last_load_details_wrapper';
CREATE OR REPLACE VIEW bulkheap.last_load AS
    SELECT * FROM bulkheap.get_last_load(), bulkheap.get_last_load_details();

CREATE FUNCTION bulkheap.get_history() RETURNS TABLE (
    id bigint, pid integer, datid oid, usesysid oid, query_id bigint, started timestamptz,
    duration interval, wal_bytes bigint, outcome text,
    schema_name text, table_name text, command text, writer text, rows bigint, pages bigint,
    flushes bigint, workers integer, deferred_indexes integer, peak_memory bigint, reason text,
    batched_indexes integer, index_reason text, batched_foreign_keys integer, foreign_key_reason text,
    parsed_rows bigint
) PARALLEL RESTRICTED ROWS 1000 LANGUAGE c AS 'MODULE_PATHNAME', 'history_wrapper';
CREATE VIEW bulkheap.history AS
    SELECT h.id, h.pid, d.datname, r.rolname AS usename, h.query_id, h.started, h.duration, h.wal_bytes,
        h.outcome, h.schema_name, h.table_name, h.command, h.writer, h.rows, h.pages, h.flushes,
        h.workers, h.deferred_indexes, h.peak_memory, h.reason, h.batched_indexes, h.index_reason,
        h.batched_foreign_keys, h.foreign_key_reason, h.parsed_rows
    FROM bulkheap.get_history() AS h
    LEFT JOIN pg_catalog.pg_database AS d ON d.oid = h.datid
    LEFT JOIN pg_catalog.pg_roles AS r ON r.oid = h.usesysid;
GRANT SELECT ON bulkheap.history TO PUBLIC;

CREATE FUNCTION bulkheap.verify(regclass)
    RETURNS TABLE (relation regclass, blkno bigint, offnum integer, attnum integer, msg text)
    STRICT ROWS 1 LANGUAGE c AS 'MODULE_PATHNAME', 'verify_wrapper';
COMMENT ON FUNCTION bulkheap.verify IS 'check a table and its B-trees through amcheck';
