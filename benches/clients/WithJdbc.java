import java.sql.DriverManager;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.Properties;

/** JDBC batches. The arguments are the value of reWriteBatchedInserts, and a number of rows. */
public final class WithJdbc {
    private static final String COLUMNS = "account_id, reference, email, status, amount, tags, payload, created_at";
    private static final int BATCH_SIZE = 1000;

    private WithJdbc() {}

    public static void main(String[] arguments) throws SQLException {
        var options = new Properties();
        for (var name : new String[] {"PGHOST", "PGPORT"}) {
            options.setProperty(name, System.getenv(name));
        }
        options.setProperty("user", System.getenv("PGUSER"));
        options.setProperty("password", System.getenv("PGPASSWORD"));
        options.setProperty("stringtype", "unspecified");
        options.setProperty("reWriteBatchedInserts", arguments[0]);

        try (var connection = DriverManager.getConnection("jdbc:postgresql:" + System.getenv("PGDATABASE"), options);
                var select = connection.prepareStatement("SELECT " + COLUMNS + " FROM incoming LIMIT ?");
                var insert = connection.prepareStatement(
                        "INSERT INTO orders (" + COLUMNS + ") VALUES (?, ?, ?, ?, ?, ?, ?, ?)")) {
            var rows = new ArrayList<String[]>();
            select.setInt(1, Integer.parseInt(arguments[1]));
            for (var result = select.executeQuery(); result.next(); ) {
                var row = new String[result.getMetaData().getColumnCount()];
                for (int column = 0; column < row.length; column++) {
                    row[column] = result.getString(column + 1);
                }
                rows.add(row);
            }

            long start = System.nanoTime();
            connection.setAutoCommit(false);
            for (int first = 0; first < rows.size(); first += BATCH_SIZE) {
                for (var row : rows.subList(first, Math.min(first + BATCH_SIZE, rows.size()))) {
                    for (int column = 0; column < row.length; column++) {
                        insert.setString(column + 1, row[column]);
                    }
                    insert.addBatch();
                }
                insert.executeBatch();
                connection.commit();
            }
            System.out.println("seconds: " + (System.nanoTime() - start) / 1e9);
        }
    }
}
